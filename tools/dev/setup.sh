# Sourced by the scripts beside it: installs what they need on Debian or Ubuntu.
# Python environments go to .venv* in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=3 PIP_DISABLE_PIP_VERSION_CHECK=1
export TF1_PYTHON=${TF1_PYTHON:-$root/.venv-tf1/bin/python}
export CONDA_FORGE_PYTHON=$root/.venv-conda/bin/python
export TORCH_PYTHON=$root/.venv-torch/bin/python
# Modules are compiled when they are first imported. With this set, every process would do so anew.
unset PYTHONDONTWRITEBYTECODE
base_python=${PYTHON:-/usr/bin/python3}
project_packages=(fuse3 python3-venv python3-dev gcc libc6-dev)

# The tests start nginx and Samba themselves, on 127.0.0.1. Debian would start them on every address.
install_without_starting='
policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
    trap "rm $policy" EXIT
    printf "#!/bin/sh\nexit 101\n" >$policy && chmod +x $policy
fi
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
for name; do
    case $name in
    nginx*) systemctl disable nginx 2>/dev/null || true ;;
    samba) systemctl disable smbd nmbd 2>/dev/null || true ;;
    esac
done'

installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# need_packages NAME... Newer releases know some libraries as NAMEt64.
need_packages() {
    local name missing=() wanted=() as_root=()
    for name; do
        installed "$name" || installed "${name}t64" || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get update -qq
    for name in "${missing[@]}"; do
        if [[ -n $(apt-cache pkgnames "${name}t64") ]]; then name+=t64; fi
        wanted+=("$name")
    done
    "${as_root[@]}" bash -ec "$install_without_starting" bash "${wanted[@]}" >/dev/null
}

# need_project [EXTRAS] Installs the checkout as a user would, and puts its command on PATH.
# Most of TensorFlow is never imported, so Python compiles the modules as it needs them.
need_project() {
    need_packages "${project_packages[@]}"
    [[ -x $root/.venv/bin/pip ]] || "$base_python" -m venv "$root/.venv"
    echo "Installing tfrecordfs${1:+[$1]} in $root/.venv" >&2
    install_project "$root/.venv/bin/python" "$root${1:+[$1]}"
    PATH=$root/.venv/bin:$PATH
}

# install_project PYTHON REQUIREMENT... It builds in the checkout, so only one may run at a time.
install_project() {
    rm -rf "$root/build" # setuptools would reuse what an earlier build left there
    quietly "$1" -m pip install --no-compile "${@:2}"
    rm -rf "$root/build" "$root/tfrecordfs.egg-info"
}

# TensorFlow 1.15 needs Python 3.7: pyenv's if there is one, or else conda-forge's.
need_tensorflow_1() {
    local folder=$root/.venv-tf1 python
    [[ $TF1_PYTHON != "$folder/bin/python" || -e $folder/done ]] && return 0
    echo "Installing TensorFlow 1.15 in $folder" >&2
    python=$(compgen -G "${PYENV_ROOT:-$HOME/.pyenv}/versions/3.7.*/bin/python" | tail -n 1) || true
    if [[ -n $python ]]; then
        "$python" -m venv "$folder"
    else
        conda_python 3.7 "$folder"
    fi
    quietly "$TF1_PYTHON" -m pip install --upgrade pip
    quietly "$TF1_PYTHON" -m pip install --no-compile tensorflow==1.15.5 'protobuf<3.21'
    touch "$folder/done"
}

# conda's Pythons lack some system calls. This one gets the dependencies, and a test installs the
# project on top of them.
need_conda_python() {
    local folder=$root/.venv-conda
    [[ -x $CONDA_FORGE_PYTHON ]] || conda_python 3.12 "$folder"
    echo "Installing the dependencies in $folder" >&2
    "$CONDA_FORGE_PYTHON" -c '
import sys, tomllib
found = tomllib.load(sys.stdin.buffer)
print(*found["build-system"]["requires"], *found["project"]["dependencies"], sep="\n")
' <"$root/pyproject.toml" >"$folder/requirements.txt"
    quietly "$CONDA_FORGE_PYTHON" -m pip install --requirement "$folder/requirements.txt" \
        mfusepy==3.1.0 # the oldest that we accept; the other environment has the newest
}

# PyTorch, for its guide. conda-forge has a build without CUDA, which is gigabytes smaller.
need_torch() {
    local folder=$root/.venv-torch
    echo "Installing PyTorch in $folder" >&2
    [[ -x $TORCH_PYTHON ]] || conda_python 3.12 "$folder" pytorch-cpu 'libblas * *openblas'
}

# conda_python VERSION FOLDER [PACKAGE...]
# The installer gets its own environment, so several can run at once.
conda_python() {
    local installer=$2-installer
    "$base_python" -m venv "$installer"
    quietly "$installer/bin/pip" install --no-compile py-rattler
    "$installer/bin/python" "$root/tools/dev/conda_python.py" "$@"
    rm -rf "$installer"
}

# Shows a command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { echo "$output" >&2; return 1; }
}
