#!/usr/bin/env bash
# install.sh FOLDER TORCH: the dry run's environment, with a CUDA build of torch, megatron-core and Transformer Engine.
# It needs Python 3.12 or later, g++ and about 8 GB of disk, but no GPU, driver or CUDA toolkit.
set -euo pipefail
env=$(realpath -m "$1") torch=$2 megatron_version=0.21.0 te_version=2.21.0
project=$(realpath "$(dirname "$0")/../..")
python=$env/bin/python
pip() { "$python" -m pip --quiet "$@"; }
python_path() { "$python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
require_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' && return
    echo "error: megatron-core $megatron_version needs Python 3.12 or later, and $1 is $("$1" --version); $2" >&2
    exit 2
}

if [[ -x $python ]]; then
    require_python "$python" "delete $env, and set PYTHON to a newer one"
else
    require_python "${PYTHON:-python3}" "set PYTHON to a newer one"
    "${PYTHON:-python3}" -m venv "$env"
fi
# First only what the binding below needs, so that the rest can be installed while it compiles.
first=("$torch" "megatron-core==$megatron_version" 'cuda-toolkit[cccl,crt]' 'setuptools<80' wheel)
install_project() { pip install "${first[@]}" --editable "${project}[dry-run]"; }
pip install "${first[@]}"
if ! "$python" -c 'import sys, torch; sys.exit(not (torch.version.cuda or "").startswith("13."))'; then
    echo "error: pip gave a build of $torch that is not for CUDA 13; set DRY_RUN_TORCH to one that is" >&2
    exit 2
fi

# Transformer Engine has a folder of its own, so that a test can also run as if it were not installed.
te=$env/transformer-engine
binding=$te/transformer_engine/wheel_lib/transformer_engine_torch.so
if [[ -f $binding && -d $te/transformer_engine-$te_version.dist-info ]]; then
    install_project
    exit
fi

# Its binding to torch is published as source only. Its own build wants nvcc and reads torch's headers once for each
# of some thirty files. Those files are plain C++, so g++ takes them as one, unoptimized.
scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT
cd "$scratch"
NVTE_PYTORCH_FORCE_BUILD=TRUE pip download --no-deps --no-build-isolation "transformer-engine-torch==$te_version"
install_project &
installing=$!
rm -rf "$te"
pip install --no-deps --target "$te" "transformer-engine==$te_version" "transformer-engine-cu13==$te_version"
tar --extract --strip-components 1 --file transformer_engine_torch-*.tar.gz
find csrc -name '*.cpp' -printf '#include "%p"\n' | sort > binding.cpp
packages=$(python_path purelib)
# The order matters: two of these folders have a common.h.
includes=(
    common_headers common_headers/common common_headers/common/include csrc "$(python_path include)"
    "$packages/torch/include" "$packages/torch/include/torch/csrc/api/include"
    "$packages"/nvidia/{cu13,cudnn,nccl}/include "$packages/nvidia/cu13/include/cccl"
)
g++ -std=c++20 -w -shared -fPIC -fvisibility=hidden "${includes[@]/#/-I}" binding.cpp -o binding.so \
    -DTORCH_EXTENSION_NAME=transformer_engine_torch -DTORCH_API_INCLUDE_EXTENSION_H -DUSE_C10D_NCCL \
    -L"$packages/torch/lib" -lc10 -ltorch -ltorch_cpu -ltorch_python
mv binding.so "$binding"
wait "$installing"
