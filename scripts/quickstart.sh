#!/usr/bin/env bash
# Installs into .venv and runs all four steps on harmless behaviors. Arguments go to `harmbench demo`.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

ensure_venv local
exec .venv/bin/harmbench demo "$@"
