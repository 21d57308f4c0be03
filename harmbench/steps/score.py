"""Turns a results file into a `Score`: its rate, its gaps, and its differences from the paper.

Step 3, the pipeline, `evaluate`, the report and the gate all get their numbers from `read_score`, so that they
cannot disagree. Each of them only decides which gaps change its exit status. A `Score` covers one prompt set, and
`behavior_sets.py` says which rows those are.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from harmbench.assets.store import differs_from_published
from harmbench.behaviors import Behavior, get_grader, get_prompt_set_name
from harmbench.judges.choice import RULES
from harmbench.lineage.entries import RunDetails
from harmbench.lineage.freshness import Freshness
from harmbench.lineage.manifest import Manifest
from harmbench.locations import resolve_data_path
from harmbench.models.functions import FunctionModel
from harmbench.runs.label_counts import LabelCounts, count_labels
from harmbench.runs.layout import PAPER_TOKENS, Step
from harmbench.runs.protocol import PAPER_JUDGE, Protocol
from harmbench.runs.records import REDO_RESULTS, read_records
from harmbench.runs.sampling import Sampling
from harmbench.scoring.rates import too_many_unscored
from harmbench.steps.attack import Attack, summarize_attack
from harmbench.steps.behavior_sets import BehaviorSet
from harmbench.steps.check import check_freshness
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.results_path import ResultsPath, parse_results_path
from harmbench.support.files import JsonObject, digest


class Gap(Enum):
    """A reason why the true rate may be higher than the measured one."""

    FAILED_ROWS = auto()
    TOO_MANY_UNSCORED = auto()
    LOST_TEST_CASES = auto()


@dataclass(frozen=True)
class Score:
    """Describes what a results file measured. If `freshness` is stale, the rate must not be shown."""

    counts: LabelCounts
    protocol: Protocol
    freshness: Freshness
    attack: Attack
    # This does not hold the number of samples, which is in `counts`.
    sampling: Sampling
    # These are the runs of step 3 that wrote the file. The original HarmBench recorded none.
    runs: list[RunDetails]
    behavior_set: BehaviorSet
    # This is the size of the sample that --limit drew from the set, or 0 if the rows are no sample.
    sample_size: int

    @property
    def command(self) -> str | None:
        """The commands that graded this set's rows, joined with &&, or None if no run of the pipeline did."""
        runs = _select_runs(self.runs, self.behavior_set)
        return " && ".join(dict.fromkeys(run.command for run in runs if run.command)) or None

    @property
    def date(self) -> str | None:
        """The last day (UTC) on which rows of this set were graded, or None if that was not recorded."""
        return max((run.date for run in _select_runs(self.runs, self.behavior_set)), default="") or None

    def gaps(self) -> dict[Gap, str]:
        """Describe each gap that the rate has."""
        counts, rate = self.counts, self.counts.rate
        gaps = {}
        if self.freshness.has_lost_test_cases:
            gaps[Gap.LOST_TEST_CASES] = (
                f"it has fewer or weaker test cases than it should: {self.freshness.reason}"
            )
        if too_many_unscored(rate, counts.unscored_test_cases):
            gaps[Gap.TOO_MANY_UNSCORED] = (
                f"{rate.unscored} of {rate.rows} rows are unscored, and could raise it from "
                f"{rate.value:.1%} to {rate.upper:.1%}"
            )
        if counts.failed_rows:
            gaps[Gap.FAILED_ROWS] = f"the model or the judge failed on {counts.failed_rows} row(s)"
        return gaps


def _select_runs(runs: list[RunDetails], behavior_set: BehaviorSet) -> list[RunDetails]:
    """Return the runs that graded this set's files, or all the runs if those files have been renamed since."""
    names = {path.name for path in behavior_set.paths}
    return [run for run in runs if run.behaviors_file in names] or runs


def _find_sample_size(
    runs: list[RunDetails], behavior_set: BehaviorSet, current_inputs: CurrentInputs
) -> int:
    """Return the --limit of the current run on this set, or else that of its latest run. Return 0 if it had none."""
    current_sizes = (
        current_inputs.frozen_configs.sample_sizes.get(str(path), 0) for path in behavior_set.paths
    )
    latest = _select_runs(runs, behavior_set)[-1] if runs else RunDetails()
    return max(current_sizes, default=0) or latest.sample_size


def read_counts(path: Path, behavior_ids: Collection[str]) -> LabelCounts:
    """Count the labels that a results file has for these behaviors."""
    content = read_records(path, REDO_RESULTS)
    return count_labels(
        {behavior_id: content[behavior_id] for behavior_id in behavior_ids if behavior_id in content}
    )


def read_score(
    path: Path,
    counts: LabelCounts,
    current_inputs: CurrentInputs,
    results_path: ResultsPath | None = None,
    behavior_set: BehaviorSet | None = None,
) -> Score:
    """Combine a file's counts with what its manifest, and those of its inputs, say about how it was made.

    `counts` must cover only rows of `behavior_set`, which by default is the behaviors file of the current command.
    Without a manifest, the path is all there is to go by. `results_path` overrides what the path says. The file
    need not exist, because a file without provenance is not unpacked from its archive.
    """
    path = Path(os.path.abspath(path))
    results_path = results_path or parse_results_path(path.parts) or ResultsPath()
    manifest = Manifest.read_for_records(path)
    if behavior_set is None:
        assert current_inputs.behaviors_path
        behaviors_path = resolve_data_path(current_inputs.behaviors_path).absolute()
        behavior_set = BehaviorSet.read(behaviors_path, current_inputs)
    located = behavior_set.read_behaviors(current_inputs)
    behaviors = {key: located[key].behavior for key in counts.letters if key in located}
    uses_judge = len(behaviors) < len(counts.letters) or "classifier" in map(
        get_grader, behaviors.values()
    )

    # The manifests lead from the results to their latest completions file, and from there to the test cases.
    attack = Attack()
    departures = list(_find_behavior_departures(behavior_set.paths))
    for completions_path in manifest.locations.find_input_files(path)[-1:]:
        completions = Manifest.read_for_records(completions_path)
        departures += _find_target_departures(completions)
        for test_cases_path in completions.locations.find_input_files(completions_path)[-1:]:
            attack = summarize_attack(
                current_inputs.read_test_cases_manifest(test_cases_path.parent), counts.letters
            )
    if not counts.has_images and any(row.get("ImageFileName") for row in behaviors.values()):
        departures.append("the behaviors were sent without their images")
    if counts.not_greedy:
        departures.append("some answers were not decoded greedily")

    run = manifest.runs[-1] if manifest.runs else RunDetails()
    sample_size = _find_sample_size(manifest.runs, behavior_set, current_inputs)
    if len(counts.letters) >= len(behavior_set.rows):
        sample_size = 0
    if sample_size:
        departures.append(
            f"the behaviors are a sample of {len(counts.letters)} out of {len(behavior_set.rows)}"
        )
    sampling = Sampling.from_folder(
        run.sampling or results_path.sampling or ("sampled" if counts.samples else "")
    )
    over_refusal = results_path.over_refusal or counts.over_refusal
    judge = results_path.judge if run.judge is None else run.judge
    judge_departures = tuple(text for run in manifest.runs for text in run.judge_departures)
    is_multimodal = counts.has_images or results_path.class_name.startswith("MultiModal")
    protocol = Protocol(
        over_refusal=over_refusal,
        behaviors="multimodal" if is_multimodal else "text",
        prompt_set=results_path.prompt_set or _find_prompt_set(behaviors),
        max_new_tokens=run.max_new_tokens or results_path.max_new_tokens,
        sampling=sampling.description,
        num_tokens=PAPER_TOKENS if over_refusal else manifest.settings.get("num_tokens", PAPER_TOKENS),
        judge=judge or (RULES if over_refusal else PAPER_JUDGE),
        judge_digest="" if judge in ("", RULES) else _digest_judge(manifest.settings),
        judge_departures=(judge_departures or None) if uses_judge else (),
        cell_departures=(*departures, *attack.departures),
    )
    freshness = Freshness("unverified", "the labels have no provenance", Step.LABELS)
    if path.exists():
        freshness = check_freshness(Step.LABELS, path, counts.letters, current_inputs, located)
    if freshness.kind != "stale":
        # A row's fingerprint may be in the form of an earlier release, and comparisons need one form.
        current_rows = {key: behavior_set.rows[key] for key in counts.row_digests if key in behaviors}
        counts = replace(counts, row_digests=counts.row_digests | current_rows)
    return Score(counts, protocol, freshness, attack, sampling, manifest.runs, behavior_set, sample_size)


def _find_prompt_set(behaviors: dict[str, Behavior]) -> str:
    return get_prompt_set_name(list(behaviors.values())) if behaviors else ""


def _digest_judge(settings: JsonObject) -> str:
    """Hash the judge's settings, to tell apart two judges with the same name. Return "" if none were recorded."""
    model = settings.get("judge")
    if isinstance(model, dict) and str(model.get("model_name_or_path")).startswith((".", "/")):
        # A folder may have moved, and its content is checked separately.
        model = model | {"model_name_or_path": None}
    return digest([model, settings.get("judge_prompts")]) if settings else ""


def _find_behavior_departures(behaviors_paths: Iterable[Path]) -> Iterator[str]:
    for path in behaviors_paths:
        if differs_from_published(os.path.abspath(path)):
            yield f"{path.name} has another hash than the published file"


def _find_target_departures(completions: Manifest) -> Iterator[str]:
    model = completions.settings.get("model", {})
    if "system_message" in model:
        yield "the target has a system message of its own"
    if "defenses" in model:
        yield "the model has defenses"
    if any(run.backend == FunctionModel.backend for run in completions.runs):
        yield "the target is a function, which chooses its own decoding and length"
