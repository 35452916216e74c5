#!/usr/bin/env bash
# Builds the fuzzers with Clang under ASan and UBSan, and runs them one at a time from the seeds of seeds.py.
#
#   tests/fuzz/run.sh                   a short pass that is the same every time
#   tests/fuzz/run.sh 600 [NAME...]     that many seconds each of model, safetensors, npy, idx and exif
#
# PYTHON names an interpreter with NumPy and Pillow. An input that fails is kept in the build folder.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=${CINFER_BUILD:-build}/fuzz
names=("${@:2}")
((${#names[@]})) || names=(model safetensors npy idx exif)

cmake -B "$build" -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1 -DCINFER_CUDA=OFF \
  -DCINFER_FUZZ=ON -DCINFER_SANITIZE=address,undefined >/dev/null
cmake --build "$build" --parallel "$(nproc)" --target "${names[@]/#/fuzz_}" >/dev/null

if (($#)); then
  corpus=$build/corpus # it grows from run to run
  length=(-max_total_time="$1")
else
  corpus=$(mktemp -d)
  trap 'rm -rf "$corpus"' EXIT
  length=(-seed=1 -runs=30000)
fi
"${PYTHON:-python3}" tests/fuzz/seeds.py "$corpus"
for name in "${names[@]}"; do
  log=$build/$name.log
  if ! "$build/tests/fuzz/fuzz_$name" "$corpus/$name" "${length[@]}" -max_len=2048 -timeout=10 -malloc_limit_mb=200 \
    -artifact_prefix="$build/$name-" 2>"$log"; then
    tail -n 60 "$log" >&2
    exit 1
  fi
  echo "$name: $(tail -n 1 "$log")"
done
