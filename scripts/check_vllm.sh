#!/usr/bin/env bash
# Checks the arguments that we pass to vLLM against vLLM's own front end, without a GPU or a build.
# Usage: scripts/check_vllm.sh [VERSION]. The source package and its dependencies go to .venv/vllm-VERSION.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

version="${1:-0.36.0}"
ensure_venv local,api,ray,dev
folder="$PWD/.venv/vllm-$version"
site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'

if [[ ! -f $folder/installed ]]; then
    echo "Installing vLLM's source into $folder ..."
    # vLLM gets a second environment that can import from the first, so that its version constraints do not
    # change the packages that the tests use.
    .venv/bin/python -m venv --clear "$folder"
    paths="$("$folder/bin/python" -c "$site_packages")/project.pth"
    .venv/bin/python -c "$site_packages" > "$paths"
    "$folder/bin/pip" install --quiet setuptools-scm setuptools-rust wheel
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE="$version" "$folder/bin/pip" download --quiet \
        --no-deps --no-binary vllm --no-build-isolation --dest "$folder" "vllm==$version"
    tar -xzf "$folder/vllm-$version.tar.gz" -C "$folder"
    "$folder/bin/pip" install --quiet --no-compile -r "$folder/vllm-$version/requirements/common.txt"
    # The source goes into the .pth file, because vLLM imports itself in a subprocess and the tests replace PYTHONPATH.
    echo "$folder/vllm-$version" >> "$paths"
    touch "$folder/installed"
fi

VLLM_TARGET_DEVICE=cpu VLLM_CACHE_ROOT="$folder/cache" \
    exec "$folder/bin/python" -m pytest tests/vllm_front_end.py
