#!/bin/sh
# Pin the images' packages afresh. Needs uv. Requirements files, unlike uv.lock, record no download addresses.
set -eu
cd "$(dirname "$0")/.."
pin() {
    uv pip compile --quiet --no-header --no-annotate --universal --python-version "$(cat .python-version)" \
        pyproject.toml "$@"
}
pin containers/cuda.in --generate-hashes > containers/cuda.txt
# By version only, and without CUDA's libraries: PyTorch's CPU and CUDA builds share a version, and each brings its own.
pin containers/cpu.in | grep -vE '^(nvidia-|cuda-|triton=)' > containers/cpu.txt
