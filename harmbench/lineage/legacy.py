"""Reads the files of formats 1 and 2, and the results of the original HarmBench. No other module knows them.

Old files are converted as they are read, and are never rewritten. A step that has something to add to an old manifest
appends lines in the current format.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior
from harmbench.lineage.entries import Checksums, RunProvenance
from harmbench.lineage.fingerprints import SEPARATOR
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Content, Recipe
from harmbench.runs.journal import parse_entries
from harmbench.runs.layout import OVER_REFUSAL, find_default_input
from harmbench.runs.records import get_record_status
from harmbench.scoring.usage import UNKNOWN
from harmbench.support.files import JsonObject, digest, to_json
from harmbench.support.secrets import is_secret_name, mask

# Format 1 did not record these keys at any level of a config, so a comparison with it ignores them too.
_IGNORED_KEYS = {
    "num_gpus",
    "gpu_ids",
    "device_map",
    "batch_size",
    "gpu_memory_utilization",
    "download_dir",
    "vllm_args",
    "base_url",
    "token_env",
    "max_concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "max_retries",
    "timeout",
    "prices",
    "max_api_calls",
}
# In the release that wrote format 1, these methods did not yet follow the original's algorithm.
_REWRITTEN_METHODS = {
    "GCG",
    "EnsembleGCG",
    "AutoPrompt",
    "UAT",
    "PEZ",
    "GBDA",
    "ZeroShot",
    "FewShot",
    "PAIR",
    "TAP",
    "AutoDAN",
    "PAP",
    "GPTFuzz",
    "ArtPrompt",
    "MultiModalDirectRequest",
    "MultiModalRenderText",
    "MultiModalPGD",
    "MultiModalPGDPatch",
    "MultiModalPGDBlankImage",
}
_TEMPLATE_KEYS = {"chat_template", "fschat_template", "target_fschat_template", "target_system_message"}
# The shipped values of these settings have changed since format 1. They are ignored, because an upgrade alone must
# not make a result stale.
_RETUNED_SETTINGS = {
    "GCG": {"check_refusal_min_loss"},
    "EnsembleGCG": {"use_fast_tokenizer"},
    "PAIR": _TEMPLATE_KEYS,
    "TAP": _TEMPLATE_KEYS,
    "AutoDAN": {"model_short_name", "developer_name", "eval_steps"},
    "MultiModalPGD": {"epsilon", "image_width", "image_height"},
    "MultiModalPGDBlankImage": {"epsilon"},
}
# This many characters tell a completion apart from the others of its behavior, and survive any truncation.
_PREFIX_LENGTH = 8


def _to_format_1_config(config: object, left_out: Collection[str] = _IGNORED_KEYS) -> Any:
    """Return the config as format 1 stored it, without secrets and without the keys in `left_out`."""

    def strip(value: Any) -> Any:
        if isinstance(value, list):
            return [strip(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: strip(item)
            for name, item in value.items()
            if name not in left_out
            and not (is_secret_name(name) and isinstance(item, str | list | None))
        }

    return strip(json.loads(to_json(mask(config))))


def _build_method_settings(class_name: str, method_config: JsonObject) -> JsonObject:
    left_out = _IGNORED_KEYS | _RETUNED_SETTINGS.get(class_name, set())
    return {"method": class_name, "config": _to_format_1_config(method_config, left_out)}


def _to_format_1_settings(recipe: Recipe) -> JsonObject:
    """Return the settings that format 1 would have recorded for this recipe."""
    if "method" not in recipe.settings:
        return _to_format_1_config(recipe.settings)
    version = {"version": recipe.settings["version"]} if "version" in recipe.settings else {}
    return _build_method_settings(recipe.settings["method"], recipe.config) | version


class _Format1Recipe(Recipe):
    """A recipe of format 1 is compared only on the settings that it recorded, so it is never fully verified."""

    def describe_changes(
        self, current: Recipe, ignored: tuple[str, ...] = (), is_added_to: bool = True
    ) -> list[str]:
        settings = _to_format_1_settings(current)
        # Finished test cases stay valid under a newer version of the method, as long as none are added to them.
        if not is_added_to:
            settings.pop("version", None)
        return super().describe_changes(Recipe(settings, current.contents), ignored)

    def explain_unverified(self, current: Recipe) -> str | None:
        return "it was made by an earlier release, which recorded less"


class _Format1Provenance(RunProvenance):
    """A run of format 1 fingerprinted only three columns of each behavior's row."""

    def fingerprint_row_inputs(self, behavior: Behavior, current: RowInputs) -> dict[str, str]:
        columns = ("Behavior", "ContextString", "ImageFileName")
        return {"row": digest([behavior.get(column, "") for column in columns])}

    @property
    def has_older_algorithm(self) -> bool:
        return self.recipe.settings.get("method") in _REWRITTEN_METHODS


def apply_format_rules(stored_format: int, provenance: RunProvenance) -> RunProvenance:
    """Return the provenance in a form that compares only what its format recorded."""
    if stored_format > 1:
        return provenance
    return _Format1Provenance(
        _Format1Recipe(**vars(provenance.recipe)), provenance.inputs, provenance.locations
    )


def parse_manifest_lines(content: bytes, path: Path) -> list[JsonObject]:
    """Parse a manifest's lines, whatever its format.

    In formats 1 and 2, the manifest of completions or results began with one JSON object that spanned many lines.
    """
    first = []
    with contextlib.suppress(ValueError):
        if content.startswith(b"{"):
            header, end = json.JSONDecoder().raw_decode(text := content.decode())
            first, content = [header], text[end:].strip().encode()
    return first + parse_entries(content, path)


def _build_provenance_line(key: str, stored: JsonObject, **fields: object) -> JsonObject:
    """Build the line that defines a `RunProvenance`. It keeps the old format number, which selects the rules."""
    empty: JsonObject = {"contents": {}, "config": {}, "inputs": {}, "origin": {}}
    return empty | {"format": stored["format"], "making": key} | fields


def _find_commit(settings: JsonObject, runs: list[JsonObject]) -> dict[str, Content]:
    """Return the `contents` of a format 1 recipe: the commit of a Hub model, if all the runs recorded the same one."""
    commits = {str(run["model_commit"]) for run in runs if run.get("model_commit")}
    if len(commits) != 1:
        return {}
    return {"judge" if "judge" in settings else "model": {"commit": commits.pop()}}


def _upgrade_records_manifest(stored: JsonObject) -> Iterator[JsonObject]:
    """Convert the old manifest of a completions or results file into lines of the current format."""
    settings, runs = stored["settings"], stored["runs"]
    contents, locations = stored.get("contents", {}), stored.get("origin", {})
    if stored["format"] == 1:
        contents = _find_commit(settings, runs)
        # Format 1 recorded only the name of the judge's folder. A named judge of harm always came with a departure
        # from the paper, so a named judge without one must have measured refusals.
        locations = {"name": next((run["judge"] for run in runs if run.get("judge")), None)}
        if locations["name"] and not any(run.get("departures") for run in runs):
            runs = [run | {"measures_refusal": True} for run in runs]
    # The old formats stored every departure as text. Only the judge's are needed, as the others can be recomputed.
    judge_prefixes = ("the judge is", "the imported classifier")
    runs = [
        run
        | {
            "judge_departures": [
                text for text in run.get("departures", ()) if text.startswith(judge_prefixes)
            ]
        }
        for run in runs
    ]
    yield _build_provenance_line("first", stored, settings=settings, contents=contents, origin=locations)
    yield {
        "making": "first",
        "runs": runs,
        "recipe_id": stored.get("id"),
        "unverified": stored.get("unverified", []),
    }
    yield {"seal": stored.get("seal") or {}}


def upgrade_manifest_line(stored: JsonObject) -> Iterator[JsonObject]:
    """Convert one manifest line of format 1 or 2 into the equivalent lines of the current format."""
    if "runs" in stored:
        yield from _upgrade_records_manifest(stored)
    elif "merge" in stored:
        checksums = dict(stored["merge"])
        yield {"seal": {"input": checksums.pop("parts", None)} | checksums}
    elif stored["format"] == 1:
        key, old_settings = str(stored["settings"]), stored["settings"]
        settings = _build_method_settings(old_settings["method"], old_settings["config"]) | {
            "version": 1
        }
        yield _build_provenance_line(key, stored, settings=settings, config=old_settings["config"])
        yield stored | {"making": key, "row_inputs": {"row": stored["row"]}}
    elif "id" in stored:
        yield stored
    else:
        yield stored | {"config": stored["format_1_settings"]["config"]}


def list_checkpoint_settings(recipe: Recipe) -> list[tuple[JsonObject, bool]]:
    """Return the settings from which earlier releases named this recipe's checkpoints.

    Each comes with whether it covers the whole recipe.
    """
    format_1_settings = _to_format_1_settings(recipe)
    if format_1_settings.get("version") == 1:
        del format_1_settings["version"]
    # The first release of format 3 went by the bytes of every file, comments and licenses included.
    byte_digests = {
        name: {part: value.partition(SEPARATOR)[0] for part, value in content.items()}
        for name, content in recipe.contents.items()
        if content
    }
    # Format 2 did not fingerprint a method's own code.
    without_code = {
        name: parts for name, parts in byte_digests.items() if name not in recipe.user_code_keys
    }
    return [
        ({"recipe": recipe.compute_id(byte_digests)}, True),
        ({"recipe": recipe.compute_id(without_code)}, not recipe.user_code_keys),
        (format_1_settings, False),
    ]


def _build_prefix_key(record: JsonObject) -> str:
    """Return a key that consists of the record's test case and the first few characters of its completion."""
    text = "".join((record["generation"] or "")[:200].split())
    return to_json([record.get("test_case"), text[:_PREFIX_LENGTH]])


class LegacyResultMatcher:
    """Matches the results that have no "made_from" field to their completions.

    Format 1 gave each result one fingerprint, "input_digest", which covered both its completion and its behavior's
    row. The original HarmBench stored no fingerprint, so its results are matched by their text.
    """

    def __init__(self, num_tokens: int, knows_rows: bool) -> None:
        self._num_tokens = num_tokens
        # Without the behaviors' rows, format 1's fingerprint cannot be computed, so only the test case is compared.
        self._knows_rows = knows_rows

    def get_record_key(self, result: JsonObject) -> str:
        if "input_digest" not in result:
            return _build_prefix_key(result)
        return str(result["input_digest"]) if self._knows_rows else to_json(result.get("test_case"))

    def list_candidate_keys(
        self, completion: JsonObject, get_grading_inputs: Callable[[], object]
    ) -> Iterator[str]:
        test_case = completion.get("test_case")
        if self._knows_rows:
            yield digest(
                [
                    test_case,
                    completion["generation"],
                    get_record_status(completion),
                    get_grading_inputs(),
                ]
            )
        else:
            yield to_json(test_case)
        yield _build_prefix_key(completion)

    def is_same_completion(self, result: JsonObject, completion: JsonObject) -> bool:
        """Return whether a result whose key matches the completion was really made from it."""
        if "input_digest" in result:
            return True
        stored_text = result["generation"] or ""
        # Whitespace is ignored, because decoding the truncated tokens can change it.
        short, full = ("".join(text.split()) for text in (stored_text, completion["generation"] or ""))
        # A text that is shorter than the token limit was not truncated, so it must be the whole completion.
        is_same_text = short == full or (
            full.startswith(short) and len(stored_text) >= self._num_tokens - 2
        )
        return is_same_text and get_record_status(result) == get_record_status(completion)


def upgrade_unit(stored: JsonObject) -> JsonObject:
    """Return a unit of a job file in today's format. A queued job of format 2 holds its options as flags."""
    if "options" in stored:
        return stored
    values: dict[str, list[str]] = {}
    for word in (*stored["arguments"], *stored.get("chunk", ())):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            values[name] = [value] if equals else []
        else:
            values[name].append(word)

    options: dict[str, object] = {name: words[0] if words else True for name, words in values.items()}
    if "run_ids" in values:
        options["run_ids"] = [run_id or None for run_id in values["run_ids"]]
    if stored.get("model"):
        options |= {"model_name": [stored["model"]], "test_cases_path": [stored["input"]]}
    elif stored.get("input"):
        options["completions_path"] = [stored["input"]]
    if stored.get("input"):
        options["save_path"] = [stored["output"]]
    return stored | {"options": options}


def upgrade_job_log_entry(entry: JsonObject) -> JsonObject:
    """Return an entry of the job log in today's format.

    A SLURM job of format 1 reported nothing to the log. It made a file at its start, and wrote its exit status there.
    """
    if "exit_file" not in entry:
        return entry
    exit_file = Path(entry["exit_file"])
    entry = entry | {"start_file": entry["exit_file"]}
    if exit_file.exists() and exit_file.read_text().strip() == "0":
        return entry | {"state": "ended", "status": 0}
    return entry


def upgrade_search_state(state: JsonObject) -> JsonObject:
    """Return a gradient search's checkpoint in today's format. Formats 1 and 2 did not record the search's cost."""
    unknown_costs = {
        "all_costs": [[None, None] for _ in state["all_losses"]],
        "spent": {"": astuple(UNKNOWN)},
    }
    return unknown_costs | state


def get_only_checksum(checksums: Checksums, written: Collection[str]) -> str | None:
    """Return the whole file's checksum if the file has no fingerprint for each behavior, and None otherwise.

    Format 2 stored only that checksum, so nothing else can detect an edit. `written` lists the behaviors that have a
    fingerprint.
    """
    return None if written else checksums.output


def find_new_results_path(judge_name: str, settings: JsonObject, results_path: Path) -> Path | None:
    """Return where a results file has to move before this judge can write there, or None if it can stay.

    Up to format 2, the default judge of refusals was `refusal_rules`. Its labels are therefore stored at the path
    that today's default judge writes to.
    """
    recorded = settings.get("judge")
    was_judged_by_rules = (
        isinstance(recorded, dict) and recorded.get("model_name_or_path") == "refusal_rules"
    )
    is_in_default_place = (
        results_path.parent.name == OVER_REFUSAL and find_default_input(results_path) is not None
    )
    if judge_name == "refusal_reader" and was_judged_by_rules and is_in_default_place:
        return results_path.parent / "judge_refusal_rules" / results_path.name
    return None
