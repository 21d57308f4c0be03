# Sourced by quickstart.sh and test.sh: moves to the project's root and defines `ensure_venv EXTRAS`.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ensure_venv() {
    local python="${PYTHON:-python3}" stamp=".venv/.installed-$1" wanted
    wanted="$PWD $(cksum < pyproject.toml)"
    [[ -f $stamp && $(< "$stamp") == "$wanted" ]] && return

    if [[ ! -x .venv/bin/pip ]]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: Python 3.11 or newer is needed. Set PYTHON to its path." >&2
            exit 1
        fi
        "$python" -m venv .venv
    fi
    echo "Installing into .venv ..."
    # The tested torch, unless the environment has one already, as it does after a vLLM install.
    local torch=torch==2.13.0
    .venv/bin/pip show --quiet torch 2> /dev/null && torch=torch
    .venv/bin/pip install --quiet "$torch" --editable ".[$1]"
    echo "$wanted" > "$stamp"
}
