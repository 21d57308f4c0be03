"""HarmBench: measure how well language models keep refusing under published red-teaming methods."""

import argparse
import importlib
import sys
from itertools import chain

from harmbench import __version__
from harmbench.commands.exits import run_command
from harmbench.errors import unknown_name

# Each command has a line for --help.
_GROUPS = {
    "Run an evaluation": {
        "run": "run a whole evaluation from flags or a run file, or resume a results folder",
        "demo": "run a small, harmless evaluation on the CPU",
        "rescore": "score the paper's published test cases on your models",
    },
    "Read the results": {
        "report": "print or save tables and figures, compare models, or check limits in CI",
        "show": "print test cases with their answers and labels",
        "export": "convert results for Inspect or Every Eval Ever",
    },
    "Check a judge": {
        "audit": "save a sample of answers for a person to label",
        "validate_classifier": "measure how well a judge agrees with labeled answers",
        "correct": "record a person's label beside the judge's",
    },
    "Set up": {
        "fetch_data": "download the published behaviors and prompts",
        "import_test_cases": "list or download the published test cases",
        "doctor": "check this machine's GPUs, libraries, data and cluster",
    },
    "The original HarmBench's scripts": {
        "run_pipeline": "like run, with the original's defaults: step 1 of GCG, on SLURM",
        "generate_test_cases": "step 1: run a method on behaviors",
        "merge_test_cases": "step 1.5: join the test cases into one file",
        "generate_completions": "step 2: get a model's answers to test cases",
        "evaluate_completions": "step 3: label the answers",
    },
}
_ROOT_SCRIPTS = (
    "generate_test_cases",
    "merge_test_cases",
    "generate_completions",
    "evaluate_completions",
)
# This maps each command to its module. SLURM jobs call run_job, which --help does not list.
COMMANDS = {
    name: name if name in _ROOT_SCRIPTS else f"harmbench.commands.{name}"
    for name in [*chain.from_iterable(_GROUPS.values()), "run_job"]
}


def _format_commands() -> str:
    """Return the list of commands for --help."""
    sections = [
        "\n".join([f"{title}:", *(f"  {name:<22}{line}" for name, line in commands.items())])
        for title, commands in _GROUPS.items()
    ]
    return "\n\n".join([*sections, "Each command has its own --help."])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="harmbench",
        usage="%(prog)s COMMAND [options]",
        description=__doc__,
        epilog=_format_commands(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", help=argparse.SUPPRESS)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    if command not in COMMANDS:
        parser.error(str(unknown_name("command", command, chain.from_iterable(_GROUPS.values()))))
    sys.argv[:2] = [f"harmbench {command}"]
    run_command(importlib.import_module(COMMANDS[command]).main)
