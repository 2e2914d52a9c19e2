#!/usr/bin/env bash
# demo.sh [FOLDER [MOUNTPOINT]]
# Installs tfrecordfs. Then it mounts your folder, or else shows it at work on a damaged dataset.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

step() {
    printf '\n$ %s\n' "$*"
    eval "$*"
}

if (($#)) && [[ ! -e $1 ]]; then
    printf 'usage: %s [FOLDER [MOUNTPOINT]]\nFOLDER is your dataset, and must exist.\n' "$0" >&2
    exit 2
elif (($#)); then
    need_project
    point=${2:-$(mktemp -d -t tfrecordfs-XXXXXX)}
    step "tfrecordfs report -- $(printf %q "$1")"
    step "tfrecordfs mount -q -- $(printf '%q %q' "$1" "$point")"
    printf 'Point your training job at %q. To finish:\n  %q unmount %q\n' \
        "$point" "$root/.venv/bin/tfrecordfs" "$point"
    exit
fi

need_project tf
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
export XDG_CACHE_HOME=$PWD/cache
python "$root/tools/dev/practice_data.py" .
echo "The folder data had 1,000 training records. It has a flipped bit, a zeroed page, a cut end and a stray file."
step 'python train.py --tfrecords data/train*' || true
step 'python train.py --tfrecords data/train* --ignore-errors'
step 'tfrecordfs run --in-place data -- python train.py --tfrecords data/train*'
printf '\nNow a shard that was whole gets damaged. The index has enough to undo that.\n'
step 'dd if=/dev/zero of=data/train-00002-of-00004.tfrecord bs=1k seek=50 count=1 conv=notrunc status=none'
step 'tfrecordfs run --in-place data -- python train.py --tfrecords data/train*'
printf '\nTo have the command tfrecordfs in your shell: source %q\n' "$root/.venv/bin/activate"
