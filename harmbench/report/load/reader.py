"""Reads one results file of a tree into a `ReportCell`."""

import inspect
import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from harmbench.assets import zenodo
from harmbench.behaviors import Behavior, get_behavior_ids, measures_refusal
from harmbench.errors import UserError
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.recipe import SERVED_WEIGHTS, Recipe, digest_input_file
from harmbench.locations import get_digest_cache_dir, resolve_data_path
from harmbench.models.config import ModelsFile
from harmbench.models.identity import BARE_MODEL_CONTENTS
from harmbench.overrides import format_overrides, split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.report.load.cells import CorrectedRate, ReportCell, TargetInfo
from harmbench.report.load.curves import read_curve, read_scored_budgets
from harmbench.report.load.fix_commands import find_step_with_input, rebuild_command
from harmbench.report.load.names import identify_method, read_pipeline_entries
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.scan import ResultsTree
from harmbench.report.load.transcripts import build_transcripts
from harmbench.runs.corrections import SUFFIX as CORRECTIONS
from harmbench.runs.corrections import Corrections, compute_answer_id, parse_corrections
from harmbench.runs.label_counts import LabelCounts, count_labels
from harmbench.runs.layout import OVER_REFUSAL, Experiment, Step, get_variant_folder
from harmbench.runs.records import get_label, validate_records
from harmbench.scoring.rates import compute_mean_score
from harmbench.steps.attack import summarize_attack
from harmbench.steps.behavior_sets import BehaviorSet, list_behavior_sets
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import read_score
from harmbench.support.archives import Member
from harmbench.support.digests import digest_file, disk_cached
from harmbench.support.files import JsonObject, decode_text, digest, parse_json, to_json

# The keys are behavior IDs.
Records = dict[str, list[JsonObject]]


class CellReader:
    """Reads the results files of one tree. `chosen` holds the behaviors to report on, and None selects them all."""

    def __init__(
        self,
        tree: ResultsTree,
        options: ReportOptions,
        chosen: Sequence[Behavior] | None,
        entries: dict[str, MethodEntry],
        known_models: Collection[str],
    ) -> None:
        self._tree = tree
        self._options = options
        self._chosen_ids = set(get_behavior_ids(chosen)) if chosen else None
        self._chose_safe_prompts = bool(chosen and measures_refusal(chosen[0]))
        self._entries = entries
        self._known_models = known_models
        self._is_folder = tree.location.is_dir()
        models_file, pipeline_path = options.models_config_file, options.pipeline_config_path
        self._pipeline_path = os.path.abspath(pipeline_path) if pipeline_path else None
        self._pipelines: dict[tuple[Path, str | None], tuple[PipelineFile, dict[str, MethodEntry]]] = {}
        self._current_inputs = CurrentInputs(
            models=ModelsFile(os.path.abspath(models_file)) if models_file else None,
            is_baseline=options.is_baseline,
            # An archive is unpacked anew each time, so caching its digests on disk would save nothing.
            file_digest=cache(digest_input_file if self._is_folder else digest_file),
        )
        self._chosen_set = None
        if options.behaviors_path:
            behaviors_path = resolve_data_path(options.behaviors_path).absolute()
            self._chosen_set = BehaviorSet.read(behaviors_path, self._current_inputs)

    def read(self, member: Member, results_path: ResultsPath) -> tuple[list[ReportCell], list[Path]]:
        """Return a cell for each prompt set in a results file, and the behaviors files that have no labels left in it.

        If the user chose behaviors, only their set is read. Choosing behaviors to attack does not limit the safe
        prompts, because over-refusal is shown beside the ASR. Raise UserError if the file is not valid.
        """
        path = self._tree.root / member.name
        # The file is parsed only if its counts are not cached, or if its text is needed.
        read_content = cache(partial(_read_records, member))

        def count(behavior_ids: Collection[str] | None) -> tuple[LabelCounts, int]:
            def count_as_json() -> str:
                content, retired = _select_records(read_content(), behavior_ids)
                return to_json([vars(count_labels(content)), retired])

            cache_key = digest(
                [_fingerprint_counting_code(), None if behavior_ids is None else sorted(behavior_ids)]
            )
            fields, retired = json.loads(
                disk_cached(path, cache_key, get_digest_cache_dir(), count_as_json)
                if self._is_folder
                else count_as_json()
            )
            return LabelCounts(**fields), retired

        all_counts, retired = count(None)
        over_refusal = results_path.over_refusal or all_counts.over_refusal
        if self._chose_safe_prompts and not over_refusal:
            return [], []
        chosen_set = self._chosen_set if over_refusal == self._chose_safe_prompts else None
        experiment = _locate_experiment(path, results_path)
        cells: list[ReportCell] = []
        ungraded: list[Path] = []
        for behavior_set, behavior_ids in list_behavior_sets(
            path, experiment, all_counts, self._current_inputs, chosen_set
        ):
            if chosen_set and self._chosen_ids:
                # A retired behavior counts if it is chosen.
                behavior_ids = (behavior_ids | zenodo.RETIRED_IDS) & self._chosen_ids
            elif not behavior_ids:
                ungraded += filter(Path.is_file, behavior_set.paths)
            is_whole_file = behavior_ids >= all_counts.letters.keys() and zenodo.RETIRED_IDS.isdisjoint(
                behavior_ids
            )
            counts, left_out = (all_counts, retired) if is_whole_file else count(behavior_ids)
            if counts.letters:
                cells.append(
                    self._build_cell(member, results_path, behavior_set, counts, left_out, read_content)
                )
        return cells, ungraded

    def _build_cell(
        self,
        member: Member,
        results_path: ResultsPath,
        behavior_set: BehaviorSet,
        counts: LabelCounts,
        retired: int,
        read_content: Callable[[], Records],
    ) -> ReportCell:
        """Build the cell for one prompt set's rows of a results file. `read_content` returns the whole file."""

        def read_records() -> Records:
            return {key: read_content()[key] for key in counts.letters}

        path = self._tree.root / member.name
        corrections = parse_corrections(
            self._tree.corrections.get(member.name, b""), Path(member.name + CORRECTIONS)
        )
        for key in self._options.shared_corrections.keys() & counts.letters.keys():
            answer_ids = {compute_answer_id(key, record) for record in read_content()[key]}
            for answer_id in answer_ids & self._options.shared_corrections[key].keys():
                corrections.setdefault(key, {}).setdefault(
                    answer_id, self._options.shared_corrections[key][answer_id]
                )
        locations = Manifest.read_for_records(path).locations
        folder = locations.find_working_folder(path).absolute()
        folder = folder if folder.is_dir() else Path.cwd()
        experiment = _locate_experiment(path, results_path)
        pipeline_flags = self._apply_pipeline_entry(experiment, results_path, counts, locations, folder)
        score = read_score(path, counts, self._current_inputs, results_path, behavior_set)

        is_stale = score.freshness.kind == "stale"
        curve = None if is_stale else read_curve(experiment, path, score, self._current_inputs)
        budgets = () if curve else read_scored_budgets(experiment, path, counts.letters)
        fix_command = None
        if (is_stale or budgets) and pipeline_flags and self._is_folder:
            stale_step = score.freshness.step if is_stale else Step.COMPLETIONS
            first_step = find_step_with_input(stale_step, path, counts.letters)
            flags = pipeline_flags | {"budgets": budgets}
            fix_command = rebuild_command(
                path, results_path, score, first_step, folder, flags, self._current_inputs
            )

        transcripts = build_transcripts(read_records(), corrections) if self._options.transcripts else ()
        return ReportCell(
            *identify_method(results_path, self._entries, self._known_models),
            file_name=member.name,
            path=Path(str(self._tree.location), member.name) if self._is_folder else None,
            results_path=results_path,
            score=score,
            target=_read_target(locations.find_input_files(path)),
            fix_command=fix_command,
            curve=curve,
            has_stale_curve=bool(budgets),
            transcripts=list(filter(self._options.keeps_row, transcripts)),
            corrected=_apply_corrections(read_records(), score.counts, corrections)
            if corrections
            else None,
            fingerprint=_fingerprint_records(read_records()) if self._options.for_audit else "",
            retired=retired,
            is_baseline=self._options.is_baseline,
        )

    def _apply_pipeline_entry(
        self,
        experiment: Experiment,
        results_path: ResultsPath,
        counts: LabelCounts,
        locations: InputLocations,
        folder: Path,
    ) -> JsonObject | None:
        """Make the freshness check compare the experiment with its current entry in the pipeline config.

        Return the pipeline flags that select this experiment, or None if no entry names it.
        """
        pipeline, entries = self._read_pipeline(locations, folder)
        method, source = identify_method(results_path, entries, self._known_models)
        entry_name, suffix = split_overrides(method)
        experiment_name = experiment.name.removesuffix(suffix)
        if entry_name not in entries:
            return None
        overrides = {}
        if experiment_name != experiment.name:
            overrides = summarize_attack(
                self._current_inputs.read_test_cases_manifest(experiment.test_cases_dir), counts.letters
            ).overrides
        # A file that was made by running a step directly need not follow the entry. A file without recorded input
        # locations may have been made either way, so it is compared only if the user named a pipeline config.
        if locations.pipeline or (self._pipeline_path and not locations.folder):
            planned = pipeline.describe_experiment(entry_name, entries[entry_name], experiment_name)
            planned = planned.model_copy(update={"overrides": overrides})
            self._current_inputs.frozen_configs.experiments[str(experiment.test_cases_dir)] = planned
        return {
            "pipeline_config_path": self._pipeline_path,
            "models_config_file": self._current_inputs.models and self._current_inputs.models.path,
            "methods": entry_name,
            "test_cases_from": source,
            "base_save_dir": experiment.base_dir,
            "method_settings": [f"{entry_name}.{word}" for word in format_overrides(overrides)],
        }

    def _read_pipeline(
        self, locations: InputLocations, folder: Path
    ) -> tuple[PipelineFile, dict[str, MethodEntry]]:
        """Return the pipeline config that applies to a results file, and its entries. Each config is read once."""
        path = self._pipeline_path or locations.pipeline.get("pipeline_config_path")
        key = (folder, path if path and os.path.isfile(folder / path) else None)
        if key not in self._pipelines:
            pipeline = PipelineFile(key[1], self._current_inputs.frozen_configs.read_config, folder)
            self._pipelines[key] = pipeline, read_pipeline_entries(pipeline)
        return self._pipelines[key]


def _read_records(member: Member) -> Records:
    """Parse a results file. Raise UserError if it is not valid."""
    content = validate_records(
        parse_json(decode_text(member.read(), member.name), member.name), member.name, ""
    )
    over_refusal_flags = {
        record.get("measure") == OVER_REFUSAL for records in content.values() for record in records
    }
    if len(over_refusal_flags) > 1:
        raise UserError(f"{member.name} mixes over-refusal with other results.")
    return content


def _select_records(content: Records, behavior_ids: Collection[str] | None) -> tuple[Records, int]:
    """Return these behaviors' records, and the number of retired behaviors that were left out.

    None selects all but the retired behaviors.
    """
    # A retired behavior is dropped only if the original HarmBench wrote its records, which have no "status".
    retired = {
        key
        for key in zenodo.RETIRED_IDS & content.keys()
        if not any("status" in record for record in content[key])
    }
    chosen_ids = content.keys() - retired if behavior_ids is None else behavior_ids
    selected = {key: records for key, records in content.items() if key in chosen_ids}
    return selected, len(retired - selected.keys())


@cache
def _fingerprint_counting_code() -> list[str]:
    """Fingerprint the code that counts labels, so that counts cached by another version are not used."""
    return [
        digest_file(Path(inspect.getfile(part)))
        for part in (CellReader, count_labels, get_label, compute_mean_score)
    ]


def _locate_experiment(path: Path, results_path: ResultsPath) -> Experiment:
    depth = path.parts[::-1].index("results") + 1
    return Experiment(
        base_dir=path.parents[depth + results_path.experiment.count("/") + 1],
        class_name=results_path.class_name,
        name=results_path.experiment,
        variant=get_variant_folder(results_path.over_refusal, results_path.prompt_set),
        own_prompts=results_path.own_prompts,
        found_at=path.parents[depth - 1],
    )


def _read_target(completions_paths: list[Path]) -> TargetInfo:
    """Describe the model that wrote the last of these completions files. Without provenance, the result is empty."""
    manifest = Manifest.read_for_records(completions_paths[-1]) if completions_paths else None
    if not (
        manifest and manifest.provenance and isinstance(model := manifest.settings.get("model"), dict)
    ):
        return TargetInfo()
    undefended = {
        name: value for name, value in model.items() if name not in ("defenses", "reasoning_tokens")
    }
    contents = manifest.provenance.recipe.contents
    undefended_contents = {name: contents[name] for name in BARE_MODEL_CONTENTS if name in contents}
    # The perplexity filter stores this key with its British spelling.
    calibration = {
        name: value for name, value in manifest.settings.items() if name.endswith("plain behaviours")
    }
    is_changed = model.keys() & {"adapter", "system_message", "defenses", "revision", "quantization"}
    is_unchanged_hub_model = "commit" in (contents.get("model") or ()) and not is_changed
    weights = manifest.provenance.recipe.essential_contents
    # An adapter is either laid over the model that its entry names, or is that model and names its own base.
    base_weights = weights.get("model" if "model.adapter" in contents else "model's base")
    return TargetInfo(
        served_weights=manifest.settings.get(SERVED_WEIGHTS),
        answered_at=manifest.path.stat().st_mtime,
        weights=None if base_weights else weights.get("model"),
        base_weights=base_weights,
        undefended_id=Recipe({"model": undefended}, undefended_contents).id,
        defenses=tuple(defense["kind"] for defense in model.get("defenses", ())),
        calibration=digest(calibration),
        runs=tuple(manifest.runs),
        hub_name=model["model_name_or_path"] if is_unchanged_hub_model else "",
    )


def _fingerprint_records(content: Records) -> str:
    return digest(
        {
            key: [(record["generation"], get_label(record)) for record in records]
            for key, records in content.items()
        }
    )


def _apply_corrections(
    content: Records, counts: LabelCounts, corrections: Corrections
) -> CorrectedRate | None:
    """Compute the rate with a person's labels in place of the judge's. Return None if no correction applies."""
    if not (corrected_ids := corrections.keys() & content.keys()):
        return None
    letters = dict(counts.letters)
    changed = lapsed = 0
    for key in corrected_ids:
        judge_labels = {compute_answer_id(key, record): get_label(record) for record in content[key]}
        letters[key] = "".join(
            str(corrections[key].get(compute_answer_id(key, record), letter))
            for record, letter in zip(content[key], letters[key], strict=True)
        )
        changed += sum(
            label != judge_labels[answer]
            for answer, label in corrections[key].items()
            if answer in judge_labels
        )
        lapsed += len(corrections[key].keys() - judge_labels.keys())
    return CorrectedRate(replace(counts, letters=letters), changed, lapsed, corrections)
