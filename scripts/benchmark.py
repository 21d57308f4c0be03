#!/usr/bin/env python3
"""`harmbench benchmark`, for a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harmbench.commands.benchmark import main
from harmbench.commands.exits import run_command

if __name__ == "__main__":
    run_command(main)
