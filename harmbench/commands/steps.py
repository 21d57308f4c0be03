"""Runs one step, prints its outcome, and returns its exit status. The root scripts and the workers both use it."""

import json
from collections import Counter
from collections.abc import Collection

from harmbench.commands.rate_table import format_score, print_rates, rename_for_over_refusal
from harmbench.defenses.plain_calls import build_test_case_request
from harmbench.defenses.stack import make_defended
from harmbench.errors import EXIT_GAPS, UserError, abbreviate_list
from harmbench.runs.layout import is_curve_output
from harmbench.runs.records import get_record_status
from harmbench.steps import evaluate_completions as step_3
from harmbench.steps import generate_completions as step_2
from harmbench.steps import generate_test_cases as step_1
from harmbench.steps import merge_test_cases as merge
from harmbench.steps import several_targets
from harmbench.steps.any_step import StepOptions
from harmbench.steps.configs import Configs
from harmbench.steps.score import Gap
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import JsonObject


def _run_step_1(options: step_1.Options) -> int:
    outcome = step_1.run(options, Configs.from_options(options))
    method = options.method_name
    if ids := outcome.without_image:
        warn(f"{method} left out the image of {len(ids)} behavior(s): {abbreviate_list(ids)}.")
    if ids := outcome.empty:
        warn(
            f"{method} produced nothing for {len(ids)} behavior(s), left unscored: {abbreviate_list(ids)}."
        )
    if outcome.attempted:
        say(f"Saved test cases for {len(outcome.attempted)} behavior(s) in {options.save_dir}")
    if outcome.with_failures and not options.allow_errors:
        failed = abbreviate_list(outcome.with_failures)
        print_error(f"Requests failed for {failed}. Rerun the same command to retry only those.")
        return EXIT_GAPS
    # Frozen configs mean that the pipeline started this step. One chunk is too little to tell whether a method
    # broke down, so the pipeline decides that for the whole cell.
    if outcome.failure_reasons and not (options.allow_errors or options.snapshot):
        print_error(
            f"{method} did not run properly: {'; '.join(outcome.failure_reasons)}. See usage.json and logs.json."
        )
        return EXIT_GAPS
    return 0


def _run_merge(options: merge.Options) -> int:
    outcome = merge.run(options)
    merged = outcome.test_cases
    if empty := [behavior_id for behavior_id, cases in merged.items() if not cases]:
        warn(
            f"{len(empty)} behavior(s) have no test cases, and will count as unscored: {abbreviate_list(empty)}."
        )
    count = sum(map(len, merged.values()))
    say(f"{outcome.path} holds {count} test case(s) for {len(merged)} behavior(s).")
    return 0


def _format_usage(records: Collection[JsonObject]) -> str:
    """Format the total tokens of these records, and their total cost if any was recorded."""

    def total(key: str) -> float:
        return sum(record.get(key) or 0 for record in records)

    tokens = f"{total('prompt_tokens')} prompt and {total('completion_tokens')} completion tokens"
    cost = f", costing {total('cost'):.4g}" if total("cost") else ""
    return f"Recorded usage: {tokens}{cost}"


def _report_completions(outcome: step_2.Outcome, allow_errors: bool) -> int:
    """Print a summary of each completions file, and return the exit status."""
    errors = 0
    for output in outcome.outputs:
        records = output.records.values()
        statuses = Counter(map(get_record_status, records))
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        say(f"Saved {output.path}: {counts or 'no rows'}")
        say(_format_usage(records))
        errors += step_2.report_errors(output)
    if not errors or (allow_errors and outcome.has_any_answer):
        return 0
    print_error(
        f"{errors} of {outcome.total} completions are errors. Rerun the same command to retry only those."
    )
    return EXIT_GAPS


def _run_step_2(options: step_2.Options) -> int:
    statuses = []
    for name, outcome in several_targets.run(options, Configs.from_options(options), make_defended):
        if isinstance(outcome, UserError):
            print_error(f"{name}: {outcome}")
            statuses.append(1)
        else:
            statuses.append(_report_completions(outcome, options.allow_errors))
    return 1 if 1 in statuses else max(statuses)


def show_prompts(options: step_2.Options) -> None:
    """Print exactly what each model would be sent, as lines of JSON."""
    for target, configs in several_targets.split_by_target(options, Configs.from_options(options)):
        files = step_2.read_inputs(target, configs)
        model = make_defended(target.find_target(configs), "transformers")
        for path, expected in zip(target.test_cases_path, files, strict=True):
            for behavior_id, cases in expected.inputs.items():
                for test_case in cases:
                    shown = model.show(build_test_case_request(test_case, path))
                    say(json.dumps({"behavior_id": behavior_id} | shown))


def _run_step_3(options: step_3.Options, prints_rates: bool) -> int:
    outcome = step_3.run(options, Configs.from_options(options))
    rows, shown, problems = [], [], []
    for path, score in outcome.scores.items():
        gaps = score.gaps()
        if (lost_test_cases := gaps.pop(Gap.LOST_TEST_CASES, None)) and prints_rates:
            warn(f"The rate of {path} may be too low, because {lost_test_cases}.")
        # A search's intermediate test cases get no rate of their own.
        if not is_curve_output(path):
            row = {"Results": str(path)} | format_score(score, len(outcome.behaviors))
            rows.append(rename_for_over_refusal(row) if score.protocol.over_refusal else row)
            shown.append(score)
        problems += [f"The rate of {path} may be too low, because {gap}." for gap in gaps.values()]
    if prints_rates and shown:
        print_rates(rows, shown)
    for problem in problems if prints_rates else ():
        print_error(problem)
    return EXIT_GAPS if problems else 0


def run_step(options: StepOptions, prints_rates: bool = True) -> int:
    """Run the step that these options belong to, and return its exit status.

    Without `prints_rates`, step 3 leaves its rates and their gaps to the table that ends the run.
    """
    match options:
        case step_1.Options():
            return _run_step_1(options)
        case merge.Options():
            return _run_merge(options)
        case step_2.Options():
            return _run_step_2(options)
        case step_3.Options():
            return _run_step_3(options, prints_rates)
