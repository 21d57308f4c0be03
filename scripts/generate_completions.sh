#!/usr/bin/env bash
# Runs generate_completions.py with the original HarmBench's positional arguments. Empty arguments are ignored.
set -euo pipefail
# sbatch runs a copy of this file, so step.sh is then found from the folder where the job was submitted.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --model_name "${1:-}"
option --behaviors_path "${2:-}"
option --test_cases_path "${3:-}"
option --save_path "${4:-}"
option --max_new_tokens "${5:-}"
switch --incremental_update "${6:-}"
run_step generate_completions.py
