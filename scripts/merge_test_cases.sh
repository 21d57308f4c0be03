#!/usr/bin/env bash
# Runs merge_test_cases.py with the original HarmBench's positional arguments. Empty arguments are ignored.
set -euo pipefail
# sbatch runs a copy of this file, so step.sh is then found from the folder where the job was submitted.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --method_name "${1:-}"
option --save_dir "${2:-}"
run_step merge_test_cases.py
