#!/usr/bin/env python3
"""`harmbench report`, for a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harmbench.commands.report import main
from harmbench.console import run_command

if __name__ == "__main__":
    run_command(main)
