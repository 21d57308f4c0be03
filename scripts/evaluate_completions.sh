#!/usr/bin/env bash
# evaluate_completions.py, with the original's positional arguments. An empty one is left out.
set -euo pipefail
# sbatch runs a copy of this file, from the folder that it was submitted in.
source "$(dirname "$0")/step.sh" 2> /dev/null || source scripts/step.sh

option --cls_path "${1:-}"
option --behaviors_path "${2:-}"
option --completions_path "${3:-}"
option --save_path "${4:-}"
run_step evaluate_completions.py
