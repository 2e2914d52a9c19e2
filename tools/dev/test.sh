#!/usr/bin/env bash
# Installs everything, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"

need_packages "${project_packages[@]}" \
    libfuse2 acl nginx-light samba smbclient systemd util-linux mount gzip rclone bindfs musl-tools
[[ $(dpkg --print-architecture) != amd64 ]] || need_packages libc6-i386

# The environments share no files, so they are installed side by side.
trap wait EXIT # a failure must leave no install running
need_tensorflow_1 &
tensorflow_1=$!
(need_conda_python; need_torch) &
conda=$!
need_project dev
tools/dev/lint.sh
wait "$tensorflow_1"
wait "$conda"
install_project "$TORCH_PYTHON" "$root" tfrecord

# The tests mostly wait for processes to start, so a worker more than there are cores pays.
exec pytest --numprocesses "$(($(nproc) > 4 ? 4 : $(nproc) + 1))" --dist worksteal "$@"
