"""All that is known of formats 1 and 2, and of the original's results.

Their bytes are never rewritten. A step that has something to add appends lines of today's format.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from harmbench.behaviors import Behavior
from harmbench.lineage.entries import Checksums, RunProvenance
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Content, Recipe
from harmbench.runs.journal import parse_entries
from harmbench.runs.layout import OVER_REFUSAL, usual_input
from harmbench.runs.records import status_of
from harmbench.scoring.usage import UNKNOWN
from harmbench.support.files import JsonObject, digest, to_json
from harmbench.support.secrets import is_secret_name, mask

# Format 1 left these out wherever they stood, and so does any comparison with it.
_LEFT_OUT = {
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
# The methods whose algorithm was not yet the original's in the release that wrote format 1.
_REWRITTEN = {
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
_TEMPLATES = {"chat_template", "fschat_template", "target_fschat_template", "target_system_message"}
# Settings that we ship with other values since. An upgrade alone must not make a result stale.
_RETUNED = {
    "GCG": {"check_refusal_min_loss"},
    "EnsembleGCG": {"use_fast_tokenizer"},
    "PAIR": _TEMPLATES,
    "TAP": _TEMPLATES,
    "AutoDAN": {"model_short_name", "developer_name", "eval_steps"},
    "MultiModalPGD": {"epsilon", "image_width", "image_height"},
    "MultiModalPGDBlankImage": {"epsilon"},
}
# Enough of a text to tell it from the others of its behavior, and less than any clip keeps.
_OPENING_CHARACTERS = 8


def _comparable(config: object, left_out: Collection[str] = _LEFT_OUT) -> Any:
    """`config` as format 1 stored it."""

    def essential(value: Any) -> Any:
        if isinstance(value, list):
            return [essential(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: essential(item)
            for name, item in value.items()
            if name not in left_out
            and not (is_secret_name(name) and isinstance(item, str | list | None))
        }

    return essential(json.loads(to_json(mask(config))))


def _method_settings(class_name: str, method_config: JsonObject) -> JsonObject:
    left_out = _LEFT_OUT | _RETUNED.get(class_name, set())
    return {"method": class_name, "config": _comparable(method_config, left_out)}


def _as_in_format_1(recipe: Recipe) -> JsonObject:
    if "method" not in recipe.settings:
        return _comparable(recipe.settings)
    version = {"version": recipe.settings["version"]} if "version" in recipe.settings else {}
    return _method_settings(recipe.settings["method"], recipe.config) | version


class _Format1Recipe(Recipe):
    """It is compared on what it recorded, and can never be fully checked."""

    def changes(self, now: Recipe, ignored: tuple[str, ...] = (), is_added_to: bool = True) -> list[str]:
        settings = _as_in_format_1(now)
        if not is_added_to:  # its test cases stay finished under a later algorithm
            settings.pop("version", None)
        return super().changes(Recipe(settings, now.contents), ignored)

    def unchecked(self, now: Recipe) -> str | None:
        return "it was made by an earlier release, which recorded less"


class _Format1Provenance(RunProvenance):
    def row_inputs(self, behavior: Behavior, now: RowInputs) -> dict[str, str]:
        columns = ("Behavior", "ContextString", "ImageFileName")
        return {"row": digest([behavior.get(column, "") for column in columns])}

    @property
    def has_other_algorithm(self) -> bool:
        return self.recipe.settings.get("method") in _REWRITTEN


def with_rules_of(stored_format: int, provenance: RunProvenance) -> RunProvenance:
    """The making, to be compared as its format allows."""
    if stored_format > 1:
        return provenance
    return _Format1Provenance(
        _Format1Recipe(**vars(provenance.recipe)), provenance.inputs, provenance.origin
    )


def stored_lines(content: bytes, path: Path) -> list[JsonObject]:
    """A manifest's lines. Formats 1 and 2 began that of records with one object over many lines."""
    first = []
    with contextlib.suppress(ValueError):
        if content.startswith(b"{"):
            whole, end = json.JSONDecoder().raw_decode(text := content.decode())
            first, content = [whole], text[end:].strip().encode()
    return first + parse_entries(content, path)


def _provenance_line(key: str, stored: JsonObject, **fields: object) -> JsonObject:
    empty: JsonObject = {"contents": {}, "config": {}, "inputs": {}, "origin": {}}
    return empty | {"format": stored["format"], "making": key} | fields


def _commit_of(settings: JsonObject, runs: list[JsonObject]) -> dict[str, Content]:
    """The one content that format 1 knew of: a hub model's commit, if every run had the same."""
    commits = {str(run["model_commit"]) for run in runs if run.get("model_commit")}
    if len(commits) != 1:
        return {}
    return {"judge" if "judge" in settings else "model": {"commit": commits.pop()}}


def _lines_of_records(stored: JsonObject) -> Iterator[JsonObject]:
    settings, runs = stored["settings"], stored["runs"]
    contents, origin = stored.get("contents", {}), stored.get("origin", {})
    if stored["format"] == 1:
        contents = _commit_of(settings, runs)
        # It has only the name of the judge's folder. A named judge of harm was always a departure.
        origin = {"name": next((run["judge"] for run in runs if run.get("judge")), None)}
        if origin["name"] and not any(run.get("departures") for run in runs):
            runs = [run | {"measures_refusal": True} for run in runs]
    # They kept every departure as text. All but the judge's can be worked out again.
    of_judge = ("the judge is", "the imported classifier")
    runs = [
        run
        | {"judge_departures": [text for text in run.get("departures", ()) if text.startswith(of_judge)]}
        for run in runs
    ]
    yield _provenance_line("first", stored, settings=settings, contents=contents, origin=origin)
    yield {
        "making": "first",
        "runs": runs,
        "recipe_id": stored.get("id"),
        "unverified": stored.get("unverified", []),
    }
    yield {"seal": stored.get("seal") or {}}


def in_todays_format(stored: JsonObject) -> Iterator[JsonObject]:
    """The lines that say what a stored line of format 1 or 2 does."""
    if "runs" in stored:
        yield from _lines_of_records(stored)
    elif "merge" in stored:
        seal = dict(stored["merge"])
        yield {"seal": {"input": seal.pop("parts", None)} | seal}
    elif stored["format"] == 1:
        key, given = str(stored["settings"]), stored["settings"]
        settings = _method_settings(given["method"], given["config"]) | {"version": 1}
        yield _provenance_line(key, stored, settings=settings, config=given["config"])
        yield stored | {"making": key, "row_inputs": {"row": stored["row"]}}
    elif "id" in stored:
        yield stored
    else:
        yield stored | {"config": stored["format_1_settings"]["config"]}


def checkpoint_settings(recipe: Recipe) -> list[JsonObject]:
    """What earlier formats made the names of this recipe's checkpoints from, where that is not today's."""
    first = _as_in_format_1(recipe)
    if first.get("version") == 1:
        del first["version"]
    # Format 2 did not follow a method's own code.
    contents = {
        name: content for name, content in recipe.contents.items() if name not in recipe.own_code
    }
    second = replace(recipe, contents=contents)
    return [first] if second.id == recipe.id else [first, {"recipe": second.id}]


def _opening(record: JsonObject) -> str:
    text = "".join((record["generation"] or "")[:200].split())
    return to_json([record.get("test_case"), text[:_OPENING_CHARACTERS]])


class OlderResults:
    """Format 1 gave a result one fingerprint, of its completion and its row. The original's are known by their text."""

    def __init__(self, num_tokens: int, knows_rows: bool) -> None:
        self._num_tokens = num_tokens
        # Without the rows, format 1's fingerprint cannot be made, and only the test case is compared.
        self._knows_rows = knows_rows

    def key_of(self, result: JsonObject) -> str:
        if "input_digest" not in result:
            return _opening(result)
        return str(result["input_digest"]) if self._knows_rows else to_json(result.get("test_case"))

    def keys_for(self, completion: JsonObject, graded_by: Callable[[], object]) -> Iterator[str]:
        test_case = completion.get("test_case")
        if self._knows_rows:
            yield digest([test_case, completion["generation"], status_of(completion), graded_by()])
        else:
            yield to_json(test_case)
        yield _opening(completion)

    def is_label_of(self, result: JsonObject, completion: JsonObject) -> bool:
        """For a result with a fitting key."""
        if "input_digest" in result:
            return True
        clipped = result["generation"] or ""
        # Decoding can change spaces.
        short, full = ("".join(text.split()) for text in (clipped, completion["generation"] or ""))
        # A text shorter than the budget was not cut, so it must be all there is.
        is_clip = short == full or (full.startswith(short) and len(clipped) >= self._num_tokens - 2)
        return is_clip and status_of(result) == status_of(completion)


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
    """Return a gradient search's checkpoint in today's format. Formats 1 and 2 did not record what it had cost."""
    unknown_costs = {
        "all_costs": [[None, None] for _ in state["all_losses"]],
        "spent": {"": astuple(UNKNOWN)},
    }
    return unknown_costs | state


def get_only_checksum(checksums: Checksums, written: Collection[str]) -> str | None:
    """Return the checksum of a whole file of records, if nothing else can show an edit. Otherwise return None.

    Format 2 had no fingerprint for each behavior, and `written` names the behaviors that have one.
    """
    return None if written else checksums.output


def find_new_place(judge_name: str, settings: JsonObject, results_path: Path) -> Path | None:
    """Return where a results file has to move before this judge can write there, or None if it can stay.

    Up to format 2, the rules were the default judge of refusals, so their labels lie where today's default writes.
    """
    recorded = settings.get("judge")
    is_by_the_rules = (
        isinstance(recorded, dict) and recorded.get("model_name_or_path") == "refusal_rules"
    )
    is_in_default_place = (
        results_path.parent.name == OVER_REFUSAL and usual_input(results_path) is not None
    )
    if judge_name == "refusal_reader" and is_by_the_rules and is_in_default_place:
        return results_path.parent / "judge_refusal_rules" / results_path.name
    return None
