#!/usr/bin/env bash
# Installs the missing packages, builds the command and classifies a bundled image. It needs no GPU and no Python.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
CUDAARCHS=${CUDAARCHS:-native} cmake -B build # one GPU architecture, which keeps the build short
cmake --build build --target infer --parallel "$(nproc)"
build/infer models/lenet.json samples/images/sneaker.png
