#!/usr/bin/env bash
# Installs what is missing, builds, and runs the C and Python tests. Tests that need a GPU are skipped without one.
# Arguments go to pytest: `--all` adds the slow tests, and `-m 'not hub'` leaves out those that download a model.
#
#   PYTHON=python3        use this interpreter and its packages, and install nothing
#   CINFER_BUILD=folder   build there instead of in build/
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${PYTHON:-} ]]; then
  tools/setup.sh --dev
  PYTHON=${XDG_CACHE_HOME:-$HOME/.cache}/cinfer/venv/bin/python
fi
build=${CINFER_BUILD:-build}
export CUDAARCHS=${CUDAARCHS:-native}
failed=()

build_and_test() {
  local folder=$1
  shift
  cmake -B "$folder" "$@"
  cmake --build "$folder" --parallel "$(nproc)"
  ctest --test-dir "$folder" --output-on-failure --no-tests=error --parallel "$(nproc)" || failed+=("ctest in $folder")
}

build_and_test "$build"
if grep -qw avx2 /proc/cpuinfo && (($(gcc -dumpversion | cut -d. -f1) >= 12)); then
  build_and_test "$build/emulated" -DCINFER_CUDA=OFF -DCINFER_EMULATOR=ON -DCMAKE_C_COMPILER=gcc
else
  echo "Skipping the kernels on the emulated GPU, which needs AVX2 and GCC 12 or later"
fi
"$PYTHON" -m pytest --durations=10 "$@" || failed+=(pytest)

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
