"""Reads and writes manifests. A manifest is the `.provenance` file beside an output, and says what it was made from.

It consists of JSON lines, which are only ever appended. All the chunks, runs and merges of an experiment share one
manifest. Each kind of line is recognized by a key:

- "settings" defines a `RunProvenance`. Other lines refer to it by the ID that is stored under "making".
- "id" holds a `BehaviorProvenance`, which step 1 writes before and after it saves a behavior's test cases.
- "runs" says that a run of step 2 or 3 has begun.
- "redoing" lists the behaviors that an --overwrite has begun to replace.
- "saving" holds the fingerprints of records that are about to be written.
- "seal" holds the `Checksums` of the output after it was written.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self

from harmbench.errors import UserError
from harmbench.lineage import legacy
from harmbench.lineage.entries import BehaviorProvenance, Checksums, RunDetails, RunProvenance
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.recipe import Recipe
from harmbench.runs.journal import append_entries, parse_entries, replace_entries
from harmbench.support.files import JsonObject, digest
from harmbench.support.locks import hold_lock

FORMAT = 3
_IF_DELETED = "If it is deleted, the work that it describes counts as finished, but unverified."
_BEHAVIOR_DETAIL_FIELDS = frozenset(BehaviorProvenance._fields[3:])
_CACHE_SIZE = 4
# This holds the bytes and the parsed form of the manifests that were read most recently, oldest first.
_cache: dict[Path, tuple[bytes, "Manifest"]] = {}


def get_manifest_path(records_path: Path) -> Path:
    """Return the path of the manifest that belongs to a completions or results file."""
    return records_path.with_name(f"{records_path.name}.provenance")


def _check_format(line: JsonObject, path: Path) -> int:
    """Return the format number of a line. Raise UserError if it has none, or if the format is too new."""
    if not isinstance(line.get("format"), int):
        raise UserError(f"{path} is not a provenance file. {_IF_DELETED}")
    if line["format"] > FORMAT:
        raise UserError(f"{path} has format {line['format']}, from a newer release. Upgrade to read it.")
    return line["format"]


class Manifest:
    """Holds the state that results from applying a manifest's lines in order.

    It is empty if the file does not exist, as is the case for the outputs of the original HarmBench.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checksums = Checksums()
        # The keys are the IDs by which other lines refer to these.
        self._run_provenances: dict[str, RunProvenance] = {}

        # The next two attributes are used only for test cases.
        # The keys are (run ID, behavior ID), and the oldest entry comes first.
        self.behavior_provenances: dict[tuple[str | None, str], BehaviorProvenance] = {}
        # Step 1 has saved these behaviors since the last merge finished.
        self.saved_since_merge: set[str] = set()

        # The remaining attributes are used only for completions and results. `provenance` is that of the latest run.
        self.provenance: RunProvenance | None = None
        self.runs: list[RunDetails] = []
        # This is the recipe's ID from when the file was started. A file that began without one never gets one.
        self.recipe_id: str | None = None
        # These behaviors have records from before the recipe was fully known.
        self.unverified: set[str] = set()
        # An --overwrite has begun to replace these behaviors, and has not finished.
        self.overwriting: set[str] = set()
        # For each behavior, this holds a fingerprint of every version of its records that a step has written.
        self.written_fingerprints: dict[str, frozenset[str]] = defaultdict(frozenset)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Read a manifest, or return an empty one if the file does not exist. Raise UserError if it is damaged.

        Only the lines that were added since the last read are parsed. Otherwise each chunk of a job would take longer
        than the one before.
        """
        content = path.read_bytes() if path.exists() else b""
        cached_content, cached = _cache.pop(path, (b"", None))
        if cached and (content + b"\n").startswith(cached_content + b"\n"):
            manifest = cached._apply_stored_lines(parse_entries(content[len(cached_content) :], path))
        else:
            manifest = cls(path)._apply_stored_lines(legacy.parse_manifest_lines(content, path))
        _cache[path] = content, manifest
        for oldest in list(_cache)[:-_CACHE_SIZE]:
            _cache.pop(oldest, None)
        return manifest._copy()

    def _copy(self) -> Self:
        """Return a copy that can be modified without affecting the cached manifest."""
        duplicate = copy.copy(self)
        containers = {
            name: value for name, value in vars(self).items() if isinstance(value, dict | list | set)
        }
        vars(duplicate).update({name: value.copy() for name, value in containers.items()})
        return duplicate

    def _apply_stored_lines(self, lines: Iterable[JsonObject]) -> Self:
        """Apply stored lines of any supported format, and return this manifest."""
        for stored in lines:
            is_older = _check_format(stored, self.path) < FORMAT
            try:
                for line in legacy.upgrade_manifest_line(stored) if is_older else [stored]:
                    self._apply_line(line)
            except (KeyError, TypeError, ValueError, AttributeError, UserError):
                raise UserError(f"{self.path} is damaged. {_IF_DELETED}") from None
        return self

    @classmethod
    def read_for_test_cases(cls, save_dir: Path) -> "Manifest":
        """Read the manifest of an experiment's test cases folder."""
        return cls.read(save_dir / "test_cases.provenance")

    @classmethod
    def read_for_records(cls, records_path: Path) -> "Manifest":
        """Read the manifest of a completions or results file. Raise UserError if it exists but describes no run."""
        manifest = cls.read(get_manifest_path(records_path))
        if manifest.provenance is None and manifest.path.exists():
            raise UserError(f"{manifest.path} is damaged. {_IF_DELETED}")
        return manifest

    @property
    def settings(self) -> JsonObject:
        """The settings of the latest run's recipe. They are empty if no run was recorded."""
        return self.provenance.recipe.settings if self.provenance else {}

    @property
    def locations(self) -> InputLocations:
        """The locations of the latest run's inputs. They are empty if no run was recorded."""
        return self.provenance.locations if self.provenance else InputLocations()

    @property
    def server_addresses(self) -> set[str | None]:
        """The base URLs of the servers that the runs used. None stands for a provider's default server."""
        return {extra["base_url"] for run in self.runs if "base_url" in (extra := run.model_extra or {})}

    def has_server_moved(self, current: Recipe) -> bool:
        """Return whether the recipe names a server address that differs from all those that earlier runs used."""
        return (
            "base_url" in current.config
            and bool(self.server_addresses)
            and current.config["base_url"] not in self.server_addresses
        )

    def get_behavior_ids(self) -> set[str]:
        """Return the IDs of the behaviors whose test cases have a provenance entry."""
        return {behavior_id for _, behavior_id in self.behavior_provenances}

    def _apply_line(self, line: JsonObject) -> None:
        """Update the attributes from one line in the current format."""
        if "id" in line:
            self._apply_behavior_line(line)
        elif "settings" in line:
            self._apply_provenance_line(line)
        elif "saving" in line:
            for behavior_id, fingerprint in line["saving"].items():
                self.written_fingerprints[behavior_id] |= {fingerprint}
        elif "redoing" in line:
            self.overwriting |= set(line["redoing"])
        elif "seal" in line:
            self.checksums = Checksums.parse(line["seal"], "")
            if self.checksums.output:
                self.saved_since_merge.clear()
            self.unverified -= set(line.get("remade", ()))
            self.overwriting -= set(line.get("finished", ()))
        else:
            self.provenance = self._run_provenances[line["making"]]
            self.runs += [
                run for run in map(RunDetails.model_validate, line["runs"]) if run not in self.runs
            ]
            self.recipe_id = line["recipe_id"]
            self.unverified = set(line["unverified"])

    def _apply_provenance_line(self, line: JsonObject) -> None:
        if line["making"] in self._run_provenances:
            return
        recipe = Recipe(dict(line["settings"]), dict(line["contents"]), dict(line["config"]))
        provenance = RunProvenance(
            recipe, MethodInputs.parse(line["inputs"], ""), InputLocations.parse(line["origin"], "")
        )
        self._run_provenances[line["making"]] = legacy.apply_format_rules(line["format"], provenance)

    def _apply_behavior_line(self, line: JsonObject) -> None:
        behavior_id, run_id = line["id"], line["run_id"]
        provenance = self._run_provenances[line["making"]] if "making" in line else None
        details = {name: line[name] for name in _BEHAVIOR_DETAIL_FIELDS.intersection(line)}
        # Removing the old entry first moves the new one to the end of the dictionary.
        self.behavior_provenances.pop((run_id, behavior_id), None)
        self.behavior_provenances[run_id, behavior_id] = BehaviorProvenance(
            behavior_id, run_id, provenance, **details
        )
        self.saved_since_merge.add(behavior_id)

    def _append(self, lines: Iterable[JsonObject], replace_file: bool = False) -> None:
        """Write the lines to the file and apply them. With `replace_file`, they replace the file's earlier lines."""
        stored = [{"format": FORMAT} | line for line in lines]
        with hold_lock(self.path):
            (replace_entries if replace_file else append_entries)(self.path, stored)
        for line in stored:
            self._apply_line(line)

    def _serialize_provenance(self, provenance: RunProvenance) -> tuple[str, list[JsonObject]]:
        """Return the ID of a run's provenance, and the line that defines it unless the manifest already has one."""
        description = {
            "settings": provenance.recipe.settings,
            "contents": provenance.recipe.contents,
            "config": provenance.recipe.config,
            "inputs": provenance.inputs.model_dump(exclude_defaults=True),
            "origin": provenance.locations.model_dump(exclude_defaults=True),
        }
        key = digest(description)
        return key, [] if key in self._run_provenances else [{"making": key} | description]

    def mark_saving_started(self, behavior_ids: Iterable[str], run_id: str | None) -> None:
        """Record that these behaviors' test cases are about to be saved.

        They count as unfinished until `add_behavior_provenances` is called for them.
        """
        self._append({"id": behavior_id, "run_id": run_id} for behavior_id in behavior_ids)

    def add_behavior_provenances(
        self, provenance: RunProvenance, run_id: str | None, details: Mapping[str, JsonObject]
    ) -> None:
        """Record what test cases were made from, after they have been saved.

        `details` maps each behavior ID to the remaining fields of its `BehaviorProvenance`.
        """
        key, lines = self._serialize_provenance(provenance)
        shared = {"run_id": run_id, "making": key}
        if slurm_job := os.environ.get("SLURM_JOB_ID"):
            shared["slurm_job"] = slurm_job
        lines += [{"id": behavior_id} | shared | fields for behavior_id, fields in details.items()]
        self._append(lines)

    def begin_run(
        self,
        provenance: RunProvenance,
        details: RunDetails,
        recipe_id: str | None,
        unverified: Collection[str],
    ) -> None:
        """Record the start of a run of step 2 or 3. Call this before adding any records.

        The first run of a file replaces any manifest that was left behind when an earlier output was deleted.
        """
        key, lines = self._serialize_provenance(provenance)
        run = {
            "making": key,
            "runs": [details.model_dump(exclude_defaults=True)],
            "recipe_id": recipe_id,
            "unverified": sorted(unverified),
        }
        self._append([*lines, run], replace_file=self.provenance is None)

    def mark_overwrite_started(self, behavior_ids: Collection[str]) -> None:
        """Record that an --overwrite is replacing these behaviors. Call this before adding its first record."""
        self._append([{"redoing": sorted(behavior_ids)}])

    def add_written_fingerprints(self, fingerprints: Mapping[str, str]) -> None:
        """Record the fingerprints of records that are about to be written, keyed by behavior ID.

        Call this before writing them, so that they do not look edited if the process is killed in between.
        """
        new = {
            key: fingerprint
            for key, fingerprint in fingerprints.items()
            if fingerprint not in self.written_fingerprints.get(key, ())
        }
        if new:
            self._append([{"saving": new}])

    def add_checksums(
        self, checksums: Checksums, finished: Collection[str] = (), remade: Collection[str] = ()
    ) -> None:
        """Record the checksums of an output that has just been written.

        The behaviors in `finished` are no longer being overwritten. Those in `remade` kept none of their earlier
        records, so they are no longer unverified.
        """
        ended = {
            "finished": self.overwriting.intersection(finished),
            "remade": self.unverified.intersection(remade),
        }
        line = {name: sorted(behavior_ids) for name, behavior_ids in ended.items() if behavior_ids}
        self._append([{"seal": checksums.model_dump(exclude_defaults=True), **line}])

    def was_made_before_requeue(self, behavior_id: str, run_id: str | None) -> bool:
        """Return whether the current SLURM job made these test cases before it was preempted and requeued.

        An --overwrite does not need to redo such work.
        """
        entry = self.behavior_provenances.get((run_id, behavior_id))
        restarted = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        return bool(restarted and entry and entry.slurm_job == os.environ.get("SLURM_JOB_ID"))
