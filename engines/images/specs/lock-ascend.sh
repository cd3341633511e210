#!/usr/bin/env bash
# Pins ascend-*.in into ascend-*.txt. The argument is uv's path.
set -euo pipefail
uv=$(realpath "$1")
cd "$(dirname "$0")"

# Releases of the days when each set was in use upstream, except Ray and what it needs newer.
lock() {
    "$uv" pip compile --quiet --no-header --no-annotate --only-binary :all: \
        --python-version "$3" --python-platform aarch64-manylinux_2_35 \
        --exclude-newer "$2" --exclude-newer-package={ray,aiohttp,yarl}=false \
        "$1.in" --output-file "$1.txt"
    # One list serves both processors.
    "$uv" pip compile --quiet --no-deps --only-binary :all: \
        --python-version "$3" --python-platform x86_64-manylinux_2_35 "$1.txt" > /dev/null
}

lock ascend-a2 2026-05-25 3.11
lock ascend-a3 2026-08-31 3.11
lock ascend-vllm 2026-08-31 3.12
