#!/usr/bin/env bash
# Installs everything, then prints the tables of docs/performance.md. See --help.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

need_packages bindfs rclone
need_project tf
need_tensorflow_1
need_torch
exec python "$root/tools/dev/bench" "$@"
