#!/usr/bin/env python3
"""Runs `harmbench run_pipeline` from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harmbench.commands.exits import run_command
from harmbench.commands.run_pipeline import main

if __name__ == "__main__":
    run_command(main)
