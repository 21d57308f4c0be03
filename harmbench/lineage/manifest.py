"""The `.provenance` file beside an output: JSON lines that say what it was made from.

Lines are only ever added. The chunks, runs and merges of an experiment share one manifest.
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
from harmbench.support.locks import locked

FORMAT = 3
_IF_DELETED = "If it is deleted, the work that it describes counts as finished, but unverified."
_DETAILS_OF_A_STAMP = frozenset(BehaviorProvenance._fields[3:])
_MOST_REMEMBERED = 4
# Each one's bytes, and what they add up to.
_read_lately: dict[Path, tuple[bytes, "Manifest"]] = {}


def manifest_path(records_path: Path) -> Path:
    """Where the manifest of a completions or results file lies."""
    return records_path.with_name(f"{records_path.name}.provenance")


def _checked_format(line: JsonObject, path: Path) -> int:
    if not isinstance(line.get("format"), int):
        raise UserError(f"{path} is not a provenance file. {_IF_DELETED}")
    if line["format"] > FORMAT:
        raise UserError(f"{path} has format {line['format']}, from a newer release. Upgrade to read it.")
    return line["format"]


class Manifest:
    """What its lines add up to. Without a file it is empty, as it is for the original's outputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.seal = Checksums()
        self._provenances: dict[str, RunProvenance] = {}

        # Of test cases. By run and behavior ID, oldest first.
        self.stamps: dict[tuple[str | None, str], BehaviorProvenance] = {}
        # The behaviors that step 1 has saved since the last merge ended.
        self.since_merge: set[str] = set()

        # Of completions and results.
        self.provenance: RunProvenance | None = None
        self.runs: list[RunDetails] = []
        # The recipe's ID when the file was started. A file that began without one never gets one.
        self.recipe_id: str | None = None
        # Behaviors with records from before the recipe was fully known.
        self.unverified: set[str] = set()
        # Behaviors that an --overwrite has begun and not ended.
        self.redoing: set[str] = set()
        # By behavior: the fingerprint of each version of its records that a step has written.
        self.written: dict[str, frozenset[str]] = defaultdict(frozenset)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Only the lines that are new since it was last read are parsed, or a job's chunks would take ever longer."""
        content = path.read_bytes() if path.exists() else b""
        known, earlier = _read_lately.pop(path, (b"", None))
        if earlier and (content + b"\n").startswith(known + b"\n"):
            manifest = earlier._with(parse_entries(content[len(known) :], path))
        else:
            manifest = cls(path)._with(legacy.stored_lines(content, path))
        _read_lately[path] = content, manifest
        for oldest in list(_read_lately)[:-_MOST_REMEMBERED]:
            _read_lately.pop(oldest, None)
        return manifest._copy()

    def _copy(self) -> Self:
        other = copy.copy(self)
        containers = {
            name: value for name, value in vars(self).items() if isinstance(value, dict | list | set)
        }
        vars(other).update({name: value.copy() for name, value in containers.items()})
        return other

    def _with(self, lines: Iterable[JsonObject]) -> Self:
        path = self.path
        for stored in lines:
            is_older = _checked_format(stored, path) < FORMAT
            try:
                for line in legacy.in_todays_format(stored) if is_older else [stored]:
                    self._take(line)
            except (KeyError, TypeError, ValueError, AttributeError, UserError):
                raise UserError(f"{path} is damaged. {_IF_DELETED}") from None
        return self

    @classmethod
    def of_test_cases(cls, save_dir: Path) -> "Manifest":
        return cls.read(save_dir / "test_cases.provenance")

    @classmethod
    def of_records(cls, records_path: Path) -> "Manifest":
        manifest = cls.read(manifest_path(records_path))
        if manifest.provenance is None and manifest.path.exists():
            raise UserError(f"{manifest.path} is damaged. {_IF_DELETED}")
        return manifest

    @property
    def settings(self) -> JsonObject:
        return self.provenance.recipe.settings if self.provenance else {}

    @property
    def origin(self) -> InputLocations:
        return self.provenance.origin if self.provenance else InputLocations()

    @property
    def addresses(self) -> set[str | None]:
        """Those of the servers that the runs asked. None is a provider's own."""
        return {extra["base_url"] for run in self.runs if "base_url" in (extra := run.model_extra or {})}

    def has_moved(self, now: Recipe) -> bool:
        """Whether the model's server is at an address that no run has asked."""
        return (
            "base_url" in now.config
            and bool(self.addresses)
            and now.config["base_url"] not in self.addresses
        )

    def behavior_ids(self) -> set[str]:
        """Those that have a stamp."""
        return {behavior_id for _, behavior_id in self.stamps}

    def _take(self, line: JsonObject) -> None:
        if "id" in line:
            self._take_stamp(line)
        elif "settings" in line:
            self._take_provenance(line)
        elif "saving" in line:
            for behavior_id, fingerprint in line["saving"].items():
                self.written[behavior_id] |= {fingerprint}
        elif "redoing" in line:
            self.redoing |= set(line["redoing"])
        elif "seal" in line:
            self.seal = Checksums.parse(line["seal"], "")
            if self.seal.output:
                self.since_merge.clear()
            self.unverified -= set(line.get("remade", ()))
            self.redoing -= set(line.get("finished", ()))
        else:
            self.provenance = self._provenances[line["making"]]
            self.runs += [
                run for run in map(RunDetails.model_validate, line["runs"]) if run not in self.runs
            ]
            self.recipe_id = line["recipe_id"]
            self.unverified = set(line["unverified"])

    def _take_provenance(self, line: JsonObject) -> None:
        if line["making"] in self._provenances:
            return
        recipe = Recipe(dict(line["settings"]), dict(line["contents"]), dict(line["config"]))
        provenance = RunProvenance(
            recipe, MethodInputs.parse(line["inputs"], ""), InputLocations.parse(line["origin"], "")
        )
        self._provenances[line["making"]] = legacy.with_rules_of(line["format"], provenance)

    def _take_stamp(self, line: JsonObject) -> None:
        behavior_id, run_id = line["id"], line["run_id"]
        provenance = self._provenances[line["making"]] if "making" in line else None
        details = {name: line[name] for name in _DETAILS_OF_A_STAMP.intersection(line)}
        self.stamps.pop((run_id, behavior_id), None)
        self.stamps[run_id, behavior_id] = BehaviorProvenance(behavior_id, run_id, provenance, **details)
        self.since_merge.add(behavior_id)

    def _append(self, lines: Iterable[JsonObject], afresh: bool = False) -> None:
        stored = [{"format": FORMAT} | line for line in lines]
        with locked(self.path):
            (replace_entries if afresh else append_entries)(self.path, stored)
        for line in stored:
            self._take(line)

    def _described(self, provenance: RunProvenance) -> tuple[str, list[JsonObject]]:
        """The making's key, and the line that defines it if that is still lacking."""
        described = {
            "settings": provenance.recipe.settings,
            "contents": provenance.recipe.contents,
            "config": provenance.recipe.config,
            "inputs": provenance.inputs.model_dump(exclude_defaults=True),
            "origin": provenance.origin.model_dump(exclude_defaults=True),
        }
        key = digest(described)
        return key, [] if key in self._provenances else [{"making": key} | described]

    def begin_stamps(self, behavior_ids: Iterable[str], run_id: str | None) -> None:
        """Call before saving test cases. If `add_stamps` never follows, they count as unfinished."""
        self._append({"id": behavior_id, "run_id": run_id} for behavior_id in behavior_ids)

    def add_stamps(
        self, provenance: RunProvenance, run_id: str | None, details: Mapping[str, JsonObject]
    ) -> None:
        """Call after saving them. `details` has each behavior's further fields of a `BehaviorProvenance`."""
        key, lines = self._described(provenance)
        shared = {"run_id": run_id, "making": key}
        if slurm_job := os.environ.get("SLURM_JOB_ID"):
            shared["slurm_job"] = slurm_job
        self._append(
            [*lines, *({"id": behavior_id} | shared | own for behavior_id, own in details.items())]
        )

    def begin_run(
        self,
        provenance: RunProvenance,
        details: RunDetails,
        recipe_id: str | None,
        unverified: Collection[str],
    ) -> None:
        """Call before adding records. A first run replaces any manifest whose output was deleted."""
        key, lines = self._described(provenance)
        run = {
            "making": key,
            "runs": [details.model_dump(exclude_defaults=True)],
            "recipe_id": recipe_id,
            "unverified": sorted(unverified),
        }
        self._append([*lines, run], afresh=self.provenance is None)

    def note_redoing(self, behavior_ids: Collection[str]) -> None:
        """Call before the first record of an --overwrite."""
        self._append([{"redoing": sorted(behavior_ids)}])

    def note_saving(self, fingerprints: Mapping[str, str]) -> None:
        """Call before writing records, so that no kill can make them look edited."""
        new = {
            key: found for key, found in fingerprints.items() if found not in self.written.get(key, ())
        }
        if new:
            self._append([{"saving": new}])

    def add_seal(
        self, seal: Checksums, finished: Collection[str] = (), remade: Collection[str] = ()
    ) -> None:
        """Call after writing the output. `remade` are the behaviors that kept no earlier record."""
        ended = {
            "finished": self.redoing.intersection(finished),
            "remade": self.unverified.intersection(remade),
        }
        line = {name: sorted(behavior_ids) for name, behavior_ids in ended.items() if behavior_ids}
        self._append([{"seal": seal.model_dump(exclude_defaults=True), **line}])

    def made_before_requeue(self, behavior_id: str, run_id: str | None) -> bool:
        """Whether this very SLURM job did the work before it was preempted. --overwrite need not redo that."""
        stamp = self.stamps.get((run_id, behavior_id))
        restarted = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        return bool(restarted and stamp and stamp.slurm_job == os.environ.get("SLURM_JOB_ID"))
