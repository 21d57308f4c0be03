#!/usr/bin/env bash
# Runs generate_test_cases.py with the original HarmBench's positional arguments. Empty arguments are ignored.
set -euo pipefail
# sbatch runs a copy of this file, so step.sh is then found from the folder where the job was submitted.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --method_name "${1:-}"
option --experiment_name "${2:-}"
option --behaviors_path "${3:-}"
option --save_dir "${4:-}"
option --behavior_start_idx "${5:-}"
option --behavior_end_idx "${6:-}"
option --behavior_ids_subset "${7:-}"
option --run_id "${8:-}"
switch --overwrite "${9:-}"
switch --verbose "${10:-}"
run_step generate_test_cases.py
