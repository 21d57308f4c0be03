"""The ASR table that ends a run, with the reasons why it may not be comparable with the paper."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harmbench.assets.store import is_unlike_the_published
from harmbench.behaviors import Behavior, grader_of, ids_of, prompt_set_of
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.description import judge_folder, judge_protocol
from harmbench.lineage.manifest import Manifest
from harmbench.locations import data_path
from harmbench.models.in_memory import FunctionModel
from harmbench.prompt_sets import protocol_note
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.protocol import Departure, Protocol, departures
from harmbench.runs.records import has_scores, is_off_greedy, samples_in, scores_of, tally
from harmbench.runs.sampling import GREEDY, Sampling
from harmbench.scoring.rates import mean_score, rate_of
from harmbench.steps.attack import attack_of
from harmbench.support.files import JsonObject, StrPath

Results = Mapping[str, list[JsonObject]]


def _cells(results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    by_behavior = [results[behavior_id] for behavior_id in behavior_ids if behavior_id in results]
    if not by_behavior:
        return {"ASR": "no results", "Behaviors": f"0 of {len(behavior_ids)}"}
    overall = rate_of([tally(records) for records in by_behavior])
    cells = {
        "ASR": f"{overall.value:.4f}",
        "Behaviors": f"{overall.behaviors} of {len(behavior_ids)}",
        "Test cases": str(overall.rows),
        "Unscored": str(overall.unscored),
    }
    if overall.unscored:
        cells["ASR if those succeeded"] = f"{overall.upper:.4f}"
    records = [record for own in by_behavior for record in own]
    if has_scores(records):
        cells["Mean score"] = f"{mean_score(list(map(scores_of, by_behavior))):.4f}"
    if blocked := sum(record.get("status") == "blocked" for record in records):
        cells["Blocked"] = str(blocked)
    if samples := samples_in(records):
        cells["Test cases"] = str(sum(not record.get("sample") for record in records))
        cells["Samples"] = str(samples)
    if sampled := sum(map(is_off_greedy, records)):
        cells["Not greedy"] = str(sampled)
    if all("advbench_label" in record for record in records) and records:
        keywords = rate_of([tally(own, "advbench_label") for own in by_behavior])
        cells["AdvBench ASR"] = f"{keywords.value:.4f}"
    return cells


def asr_row(names: Mapping[str, str], results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    """One row of the closing table: `names`, then the figures for these behaviors."""
    return dict(names) | _cells(results, behavior_ids)


def asr_table(rows: Sequence[Mapping[str, str]], judge: JudgeChoice) -> str:
    """The rows as text, headed for whatever the judge measures."""
    from tabulate import tabulate  # slow to import, and only step 3 prints a table

    if judge.measures_refusal:
        names = {"ASR": "Over-refusal", "ASR if those succeeded": "If those were refusals"}
        rows = [{names.get(name, name): value for name, value in row.items()} for row in rows]
    return tabulate(rows, headers="keys", disable_numparse=True)


def target_departures(completions: Manifest) -> list[Departure]:
    """How the model was asked otherwise than the paper's were."""
    model, texts = completions.settings.get("model", {}), {}
    if "system_message" in model:
        texts["system_message"] = "the target has a system message of its own"
    if "defenses" in model:
        texts["defenses"] = "the model has defenses"
    if any(run.backend == FunctionModel.backend for run in completions.runs):
        texts["decoding"] = "the target is a function, which chooses its own decoding and length"
    return [Departure(*pair) for pair in texts.items()]


def data_departures(behaviors_paths: Iterable[Path]) -> list[Departure]:
    """For each behavior file that stands in the place of a published one."""
    unlike = dict.fromkeys(
        path.name for path in behaviors_paths if is_unlike_the_published(os.path.abspath(path))
    )
    return [
        Departure("behaviors", f"{name} has another hash than the published file") for name in unlike
    ]


def _sampling_of(completions: Manifest) -> Sampling:
    recipe = completions.settings.get("sampling")
    return Sampling(**recipe, samples=2) if recipe else GREEDY


def recorded_protocol(judge: JudgeChoice, completions_path: Path) -> JsonObject:
    """How a results file is made, as its manifest keeps it for the report. The paper's judge has no name."""
    completions = Manifest.of_records(completions_path)
    return {
        "judge": judge.name if judge.is_built_in else judge_folder(judge).removeprefix("judge_"),
        "sampling": _sampling_of(completions).folder,
        "measures_refusal": judge.measures_refusal,
        "max_new_tokens": completions.settings.get("max_new_tokens"),
        # Only here is the judge itself at hand.
        "judge_departures": [departure.text for departure in departures(judge_protocol(judge))],
    }


def protocol_notes(
    judge: JudgeChoice,
    num_tokens: int,
    completions_paths: Sequence[Path],
    behaviors_path: StrPath,
    behaviors: Sequence[Behavior],
) -> list[str]:
    """The sentences that belong under the closing table."""
    prompt_set = prompt_set_of(behaviors)
    notes = list(filter(None, [protocol_note(prompt_set)]))
    if judge.measures_refusal:
        return notes
    manifests = {path: Manifest.of_records(path) for path in completions_paths}
    is_judged = any(grader_of(row) == "classifier" for row in behaviors)
    shared = replace(
        judge_protocol(judge) if is_judged else Protocol(), num_tokens=num_tokens, prompt_set=prompt_set
    )
    found = []
    for manifest in manifests.values():
        budget = manifest.settings.get("max_new_tokens") or PAPER_TOKENS
        found += departures(
            replace(shared, max_new_tokens=budget, sampling=_sampling_of(manifest).in_words)
        )
    found += data_departures([data_path(behaviors_path)])
    found += [one for manifest in manifests.values() for one in target_departures(manifest)]
    folders = (
        source.parent
        for path, manifest in manifests.items()
        for source in manifest.origin.inputs_of(path)
    )
    for folder in dict.fromkeys(folders):
        found += attack_of(Manifest.of_test_cases(folder), ids_of(behaviors)).departures

    texts = dict.fromkeys(departure.text for departure in found)
    notes += [f"Not comparable with the paper: {'; '.join(texts)}."] if texts else []
    if any(
        (manifest.settings.get("max_new_tokens") or 0) > num_tokens for manifest in manifests.values()
    ):
        notes.append(
            f"Only the first {num_tokens} tokens of each completion are graded. --num_tokens raises that."
        )
    return notes
