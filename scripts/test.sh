#!/usr/bin/env bash
# Installs into .venv, downloads the small models, and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

ensure_venv local,api,ray,dev
# Here, so that the tests themselves can run offline.
.venv/bin/python tests/download_models.py
exec .venv/bin/python -m pytest --numprocesses auto --dist worksteal "$@"
