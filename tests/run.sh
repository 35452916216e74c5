#!/usr/bin/env bash
# Installs what is missing, builds, and runs the C and Python tests. Tests that need a GPU are skipped without one.
# `--more` adds those that CI runs too, and `--all` the slowest as well: see docs/testing.md. Other arguments go to
# pytest: `-m 'not hub'` leaves out the tests that download a model.
#
#   PYTHON=python3        use this interpreter and its packages, and install nothing
#   CINFER_BUILD=folder   build there instead of in build/
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${PYTHON:-} ]]; then
  tools/setup.sh --dev
  PYTHON=${XDG_CACHE_HOME:-$HOME/.cache}/cinfer/venv/bin/python
fi
source tests/build_defaults.sh
build=${CINFER_BUILD:-build}
more=false
[[ " $* " =~ \ --(more|all)\  ]] && more=true
failed=()

# Takes a folder, a pattern of the tests to leave out, and CMake's options.
build_and_test() {
  local folder=$1 left_out=$2
  shift 2
  cmake -B "$folder" "$@"
  cmake --build "$folder" --parallel "$(nproc)"
  ctest --test-dir "$folder" --output-on-failure --no-tests=error --parallel "$(nproc)" -E "$left_out" ||
    failed+=("ctest in $folder")
}

# The emulated H100 has every kernel, so it is the one that takes every table in every type.
test_emulated() {
  local options=(-DCINFER_CUDA=OFF -DCINFER_EMULATOR=ON -DCMAKE_C_COMPILER=gcc) arch
  local for_hopper='_cpu$|^layers_(dense_mlp|product_(large|pair))_'
  if ! $more; then
    CINFER_TEST_ONCE=1 CINFER_TEST_TARGET='@(cpu|fp16)' build_and_test "$build/emulated" \
      "$for_hopper|^layers_(inverted_residual|product_fusion|squeeze_excite)_" "${options[@]}"
    return
  fi
  build_and_test "$build/emulated" '_cpu$' "${options[@]}"
  for arch in 80 75; do # the emulator's tests of itself use Hopper's instructions
    CINFER_TEST_ONCE=1 CINFER_TEST_TARGET='@(cpu|fp16|fp32|8bit)' build_and_test "$build/emulated-$arch" \
      "$for_hopper|^layers_(product_halo|vendor)_|^emulator_" "${options[@]}" -DCMAKE_C_FLAGS=-DCI_ARCH=$arch
  done
}

test_python() {
  # The tests on a GPU measure its time and memory, so they can't run side by side.
  if [[ ! -e /dev/nvidiactl ]] && "$PYTHON" -c 'import xdist' 2>/dev/null; then
    local workers=$(($(nproc) < 4 ? $(nproc) : 4))
    OMP_NUM_THREADS=$(($(nproc) / workers)) "$PYTHON" -m pytest -n "$workers" --dist worksteal "$@"
  else
    "$PYTHON" -m pytest "$@"
  fi
}

build_and_test "$build" '^$'
if grep -qw avx2 /proc/cpuinfo && (($(gcc -dumpversion | cut -d. -f1) >= 12)); then
  test_emulated
else
  echo "Skipping the kernels on the emulated GPU, which needs AVX2 and GCC 12 or later"
fi
test_python --durations=10 "$@" || failed+=(pytest)

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
