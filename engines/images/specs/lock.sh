#!/usr/bin/env bash
# Pins each set's NAME.in into NAME.txt, and keeps the pins that still fit. The argument is uv's path.
set -euo pipefail
uv=$(realpath "$1")
cd "$(dirname "$0")"

lock() {
    "$uv" pip compile --quiet --no-header --no-annotate "$1.in" --output-file "$1.txt" "${@:2}"
}

# Releases of the days when the set was in use upstream, except Ray and what it needs newer.
lock_as_of() {
    lock "$2" --exclude-newer "$1" --exclude-newer-package={ray,aiohttp,yarl}=false "${@:3}"
}

for set in cpu cpu-vllm; do
    lock $set --universal --python-version 3.11 --excludes - <<< torch
done
for set in cuda cuda-vllm; do
    # Transformer Engine's wheel calls a function that torch's cuBLAS 13.1 lacks.
    lock_as_of 2026-08-31 $set --universal --python-version 3.11 --overrides - <<< nvidia-cublas==13.4.1.1
done
ascend=(--only-binary :all: --python-platform aarch64-manylinux_2_35)
lock_as_of 2026-05-25 ascend-a2 --python-version 3.11 "${ascend[@]}"
lock_as_of 2026-08-31 ascend-a3 --python-version 3.11 "${ascend[@]}"
lock_as_of 2026-08-31 ascend-vllm --python-version 3.12 "${ascend[@]}"
