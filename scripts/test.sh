#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

ensure_venv local,dev
exec .venv/bin/python -m pytest "$@"
