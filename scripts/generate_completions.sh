#!/usr/bin/env bash
# generate_completions.py, with the original's positional arguments. An empty one is left out.
set -euo pipefail
# sbatch runs a copy of this file, from the folder that it was submitted in.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --model_name "${1:-}"
option --behaviors_path "${2:-}"
option --test_cases_path "${3:-}"
option --save_path "${4:-}"
option --max_new_tokens "${5:-}"
switch --incremental_update "${6:-}"
run_step generate_completions.py
