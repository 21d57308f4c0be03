"""Step 2: send test cases to a target model and save its greedy completions."""

import argparse
import json
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.exits import run_command
from harmbench.errors import EXIT_GAPS, UserError
from harmbench.models.factory import make_model
from harmbench.models.interface import Model
from harmbench.models.plain_calls import request_for
from harmbench.moved import moved_name
from harmbench.runs.records import Record, TestCase, status_of
from harmbench.runs.run_file import RunFile
from harmbench.runs.test_case_files import TestCases
from harmbench.steps import generate_completions as step
from harmbench.steps import several_targets
from harmbench.support.console import complain, say

__getattr__ = partial(moved_name, __name__)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", nargs="+", required=True, help=flags.MODEL_HELP)
    flags.add_models_config(parser)
    parser.add_argument("--test_cases_path", type=Path, nargs="+", required=True, help="one or more test_cases.json")
    parser.add_argument(
        "--save_path",
        type=Path,
        nargs="+",
        default=[],
        help=f"a completions file for each of them; for several models, put {several_targets.MODEL_SLOT} in it",
    )
    flags.add_behaviors(parser, "if given, only its rows get completions", required=False)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the entry's num_gpus)")
    flags.add_generation(parser)
    flags.add_overwrite(parser)
    flags.add_snapshot(parser)
    parser.add_argument(
        "--allow_errors", action="store_true", help="exit 0 if only some rows are errors, so that step 3 still runs"
    )
    parser.add_argument(
        "--show_prompts",
        action="store_true",
        help="print each exact prompt and its token ids as a line of JSON, and generate nothing",
    )
    args = parser.parse_args(argv)
    args.model_names, args.model_name = args.model_name, args.model_name[0]
    return args


def usage_line(records: Collection[Record]) -> str:
    """The tokens, and any cost, that these records add up to."""
    prompt, completion, cost = (
        sum(record.get(key) or 0 for record in records) for key in ("prompt_tokens", "completion_tokens", "cost")
    )
    return f"Recorded usage: {prompt} prompt and {completion} completion tokens" + (
        f", costing {cost:.4g}" if cost else ""
    )


def report(output: RunFile[TestCase]) -> int:
    """Say what the file holds, and return the number of errors in it."""
    records = output.records.values()
    statuses = Counter(map(status_of, records))
    say(f"Saved {output.path}: " + (", ".join(f"{count} {status}" for status, count in statuses.items()) or "no rows"))
    say(usage_line(records))
    return step.report_errors(output)


def show_prompts(model: Model, test_cases: TestCases, path: Path) -> None:
    """Print exactly what the model would be sent, as lines of JSON."""
    for behavior_id, cases in test_cases.items():
        for test_case in cases:
            say(json.dumps({"behavior_id": behavior_id} | model.show(request_for(test_case, path))))


def _status_of(outcome: step.Outcome, allow_errors: bool) -> int:
    errors = sum(map(report, outcome.outputs))
    if not errors or (allow_errors and errors < outcome.total):
        return 0
    complain(f"{errors} of {outcome.total} completions are errors. The same command asks again for those alone.")
    return EXIT_GAPS


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    each = several_targets.options_for_each(
        args.model_names, flags.as_options(step.Options, args, **flags.configs(args))
    )
    if args.show_prompts:
        for options in each:
            for path, test_cases in zip(options.test_cases_path, step.chosen_test_cases(options), strict=True):
                show_prompts(make_model(options.entry, "transformers"), test_cases, path)
        return 0

    statuses = []
    for options, outcome in several_targets.run(each, make_model):
        if isinstance(outcome, UserError):
            complain(f"{options.model_name}: {outcome}")
            statuses.append(1)
        else:
            statuses.append(_status_of(outcome, args.allow_errors))
    return 1 if 1 in statuses else max(statuses)


if __name__ == "__main__":
    run_command(main)
