# Other scripts source this file. It changes to the project's root and defines `ensure_venv EXTRAS`, which
# installs the project with those extras into .venv unless that is already up to date.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ensure_venv() {
    local python="${PYTHON:-python3}" marker=".venv/.installed-$1" fingerprint
    fingerprint="$PWD $(cksum < pyproject.toml)"
    [[ -f $marker && $(< "$marker") == "$fingerprint" ]] && return

    if [[ ! -x .venv/bin/pip ]]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: Python 3.11 or newer is needed. Set PYTHON to its path." >&2
            exit 1
        fi
        "$python" -m venv .venv
    fi
    echo "Installing into .venv ..."
    # Install the tested version of torch, unless the environment already has torch, as it does after installing vLLM.
    local torch=torch==2.13.0
    .venv/bin/pip show --quiet torch 2> /dev/null && torch=torch
    .venv/bin/pip install --quiet "$torch" --editable ".[$1]"
    echo "$fingerprint" > "$marker"
}
