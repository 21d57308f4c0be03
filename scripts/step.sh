# The four scripts that take the original HarmBench's positional arguments source this file.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
flags=()

# `option` adds a flag with its value unless the value is empty. `switch` adds a flag if its value is True.
option() { [[ -z ${2:-} ]] || flags+=("$1=$2"); }
switch() { [[ ${2:-} != True ]] || flags+=("$1"); }

# Runs a root script with the collected flags. It uses $PYTHON if that is set, then the active environment's
# Python, and then the Python in the quickstart's .venv.
run_step() {
    local python=python
    if [[ -z ${VIRTUAL_ENV:-} && ${CONDA_DEFAULT_ENV:-base} == base && -x $root/.venv/bin/python ]]; then
        python=$root/.venv/bin/python
    fi
    exec "${PYTHON:-$python}" -u "$root/$1" ${flags[@]+"${flags[@]}"}
}
