#!/usr/bin/env bash
# ruff on everything, and strict mypy on everything but the tests. Both must be on PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."
ruff check .
ruff format --check .

# mypy can't follow setuptools' mapping of folders to packages, so it gets them as installed.
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
mkdir -p "$tree/tfrecordfs/tools"
ln -s "$PWD"/tools/package/*.py "$PWD"/{index,vfs} "$tree/tfrecordfs"
ln -s "$PWD"/tools/{*.py,api,commands,job,options,output,steps} "$tree/tfrecordfs/tools"
ln -s "$PWD"/tools/dev/*.py "$PWD"/tools/dev/bench/*.py "$tree"
checkout=$PWD
cd "$tree"
mypy --config-file "$checkout/pyproject.toml" --cache-dir "$checkout/.mypy_cache" tfrecordfs ./*.py
