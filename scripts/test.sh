#!/usr/bin/env bash
# Installs into .venv, downloads the small models, and runs the tests. --quick leaves out the slow
# ones, and other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

ensure_venv local,api,ray,dev
# The models are downloaded first, so that the tests themselves can run offline.
.venv/bin/python tests/download_models.py
# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
.venv/bin/python -m compileall -q baselines harmbench
arguments=()
for argument in "$@"; do
    if [[ $argument == --quick ]]; then arguments+=(-m "not slow"); else arguments+=("$argument"); fi
done
exec .venv/bin/python -m pytest --numprocesses auto --dist worksteal ${arguments[@]+"${arguments[@]}"}
