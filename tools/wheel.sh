#!/usr/bin/env bash
# Builds a wheel that holds every library that it uses, so that it needs only Python and, for a GPU, the driver.
#
#   tools/wheel.sh [FOLDER]           writes it there, or in dist/
#
#   CUDACXX=/path/to/nvcc             the toolkit; a wheel from CUDA 12 serves more drivers than one from CUDA 13
#   CUDAARCHS='80;90'                 the GPU architectures; by default all
#   CMAKE_ARGS=-DCINFER_CUDA=OFF      for the CPU only; otherwise a missing toolkit is an error
set -euo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."

tools/setup.sh --wheel
PATH=${XDG_CACHE_HOME:-$HOME/.cache}/cinfer/wheel-venv/bin:$PATH
plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT

CMAKE_ARGS="-DCINFER_CUDA=REQUIRED -DCINFER_SELF_CONTAINED=ON ${CMAKE_ARGS:-}" \
  python -m build --wheel --no-isolation --outdir "$plain"
auditwheel repair --wheel-dir "$out" "$plain"/*.whl
