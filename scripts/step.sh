# Sourced by the four scripts that take the original's positional arguments.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
flags=()

option() { [[ -z ${2:-} ]] || flags+=("$1=$2"); }
switch() { [[ ${2:-} != True ]] || flags+=("$1"); }

# With $PYTHON, else the active environment's Python, else that of the quickstart's .venv.
run_step() {
    local python=python
    if [[ -z ${VIRTUAL_ENV:-} && ${CONDA_DEFAULT_ENV:-base} == base && -x $root/.venv/bin/python ]]; then
        python=$root/.venv/bin/python
    fi
    exec "${PYTHON:-$python}" -u "$root/$1" ${flags[@]+"${flags[@]}"}
}
