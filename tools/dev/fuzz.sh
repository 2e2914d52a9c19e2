#!/usr/bin/env bash
# fuzz.sh scanner|codecs|restoring|decoder|loops|plan [SECONDS]
# Fuzzes a target of tests/support/fuzz_targets.py. For `loops`, the C is built with ASan and UBSan.
# `plan` is the preloaded reader, which has a fuzzer of its own.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

need_project
quietly pip install atheris pytest
if [[ $1 == plan ]]; then
    PYTHONPATH=$root/tests/support exec python "$root/tests/preload/fuzz_plan.py" "${2:-600}"
fi
work=$(mktemp -d)
echo "The corpus and any finding go to $work" >&2
mkdir "$work/corpus"

if [[ $1 == loops ]]; then
    need_packages clang
    cp -r "$(python -c 'import tfrecordfs; print(*tfrecordfs.__path__)')" "$work"
    include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
    checks=(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -fsanitize-trap=undefined)
    clang -O2 -g -c -fPIC "${checks[@]}" -I"$include" "$root/index/records/_native.c" -o "$work/native.o"
    gcc -shared "$work/native.o" -o "$(echo "$work"/tfrecordfs/index/records/_native.*.so)" # atheris has the runtime
    LD_PRELOAD=$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
    export LD_PRELOAD PYTHONPATH=$work PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0
fi
cd "$work"
exec python "$root/tests/support/fuzz.py" "$1" corpus -max_total_time="${2:-600}" -max_len=1024 -timeout=20
