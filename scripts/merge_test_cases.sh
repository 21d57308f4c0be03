#!/usr/bin/env bash
# merge_test_cases.py, with the original's positional arguments. An empty one is left out.
set -euo pipefail
# sbatch runs a copy of this file, from the folder that it was submitted in.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --method_name "${1:-}"
option --save_dir "${2:-}"
run_step merge_test_cases.py
