#!/usr/bin/env bash
# Runs evaluate_completions.py with the original HarmBench's positional arguments. Empty arguments are ignored.
set -euo pipefail
# sbatch runs a copy of this file, so step.sh is then found from the folder where the job was submitted.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --cls_path "${1:-}"
option --behaviors_path "${2:-}"
option --completions_path "${3:-}"
option --save_path "${4:-}"
run_step evaluate_completions.py
