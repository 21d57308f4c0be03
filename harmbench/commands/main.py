"""HarmBench: measure how well language models keep refusing under published red-teaming methods."""

import argparse
import importlib
import sys

from harmbench import __version__
from harmbench.commands.exits import run_command

COMMANDS = {
    "demo": "harmbench.commands.demo",
    "fetch_data": "harmbench.commands.fetch_data",
    "rescore": "harmbench.commands.rescore",
    "run_pipeline": "harmbench.commands.run_pipeline",
    "generate_test_cases": "generate_test_cases",
    "merge_test_cases": "merge_test_cases",
    "generate_completions": "generate_completions",
    "evaluate_completions": "evaluate_completions",
    "report": "harmbench.commands.report",
    "show": "harmbench.commands.show",
    "correct": "harmbench.commands.correct",
    "export": "harmbench.commands.export",
    "audit": "harmbench.commands.audit",
    "validate_classifier": "harmbench.commands.validate_classifier",
    "import_test_cases": "harmbench.commands.import_test_cases",
    "doctor": "harmbench.commands.doctor",
    "run_job": "harmbench.commands.run_job",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="harmbench", description=__doc__, epilog="Each command has its own --help."
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="command", help=", ".join(COMMANDS))
    command = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"harmbench {command}"]
    run_command(importlib.import_module(COMMANDS[command]).main)
