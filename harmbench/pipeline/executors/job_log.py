"""Records the state of each unit that was started, so that other jobs, --status and later runs can read it.

The log is the file jobs.journal in the results folder, and has three kinds of entry:

- A submission has "slurm_id", and says which SLURM job a unit was assigned to.
- A report from a SLURM job has "task" but no "slurm_id". "task" is the stored key for the job's name in this log.
- An entry from a local or Ray run has the "host" and "pid" of the driver, which is the process that runs the plan.
"""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import psutil

from harmbench.lineage import legacy
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.client import QueuedJob
from harmbench.pipeline.units import Unit
from harmbench.runs.journal import append_entries, read_entries
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject
from harmbench.support.locks import hold_lock

UnitState = Literal["queued", "running", "ended", "failed", "never ran", "cancelled"]
ACTIVE: tuple[UnitState, ...] = ("queued", "running")


@dataclass(frozen=True)
class UnitAttempt:
    """Describes the latest attempt to run a unit."""

    state: UnitState
    log_path: str | None = None
    slurm_id: str | None = None
    cluster: str | None = None
    # These are the keys of the units that it waits for.
    parents: tuple[str, ...] = ()
    # This is SLURM's reason for not having started the job yet.
    reason: str | None = None
    # This is the key of the first unit in its batch.
    batch: str | None = None
    # A unit of step 1 that was submitted to SLURM has these: its folder of test cases, and its behaviors file.
    output: str | None = None
    behaviors_path: str | None = None


@dataclass(frozen=True)
class SlurmTask:
    """Describes a job that was submitted to SLURM, either alone or as a task of an array."""

    name: str
    units: list[Unit]
    slurm_id: str
    # The job creates this file as soon as it starts.
    start_file: Path
    log_path: Path


def _find_process(pid: int, started: float | None) -> psutil.Process | None:
    """Return the process with this ID and start time, or None if it has ended, even if its ID was reused."""
    try:
        process = psutil.Process(pid)
        is_same = started is None or abs(process.create_time() - started) < 2
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


class _LogState:
    """Combines the job log's entries with SLURM's queue and this machine's processes, to find each unit's state."""

    def __init__(self, job_log: "JobLog") -> None:
        self._tree = job_log.tree
        self.find_driver = cache(_find_process)
        self._read_queue = cache(client.read_jobs)
        self.latest: dict[str, JsonObject] = {}
        self.submitted: list[JsonObject] = []
        # A job may report before its submission is logged, so the reports are collected separately and merged in
        # afterward.
        reported: dict[tuple[str, str], JsonObject] = {}
        for entry in map(legacy.upgrade_job_log_entry, read_entries(job_log.path, ["key", "log"])):
            if "task" in entry and "slurm_id" not in entry:
                reported[entry["task"], entry["key"]] = entry
            else:
                self.latest[entry["key"]] = entry
                if "slurm_id" in entry:
                    self.submitted.append(entry)
        self._tasks_that_reported = {task for task, _ in reported}
        for key, entry in self.latest.items():
            self.latest[key] = entry | reported.get((entry.get("task", ""), key), {})

    def is_for_this_tree(self, entry: JsonObject) -> bool:
        """Return whether the entry was written for this tree. A copy of a tree has the log, but not the jobs."""
        return entry.get("tree", self._tree) == self._tree

    def find_slurm_job(self, entry: JsonObject) -> QueuedJob | None:
        """Return the entry's job in SLURM's queue, or None if it is not there or belongs to another tree."""
        if "slurm_id" not in entry or not self.is_for_this_tree(entry):
            return None
        return self._read_queue(entry.get("cluster")).get((entry["slurm_id"], entry["slurm_name"]))

    def infer_state(self, entry: JsonObject) -> UnitState:
        """Return the unit's current state, which differs from the logged one if its job or driver has died."""
        if "slurm_id" in entry:
            return self._infer_slurm_state(entry)
        state: UnitState = entry["state"]
        is_on_this_host = entry["host"] == socket.gethostname()
        if state in ACTIVE and (
            not self.is_for_this_tree(entry)
            or (is_on_this_host and not self.find_driver(entry["pid"], entry.get("started")))
        ):
            return "failed" if state == "running" else "never ran"
        return state

    def _infer_slurm_state(self, entry: JsonObject) -> UnitState:
        job = self.find_slurm_job(entry)
        reported_state = entry.get("state")
        if "status" in entry:
            return entry["state"]
        if job and job.is_active:
            is_current_unit = reported_state == "running" or (
                reported_state is None and not entry.get("packed")
            )
            return "running" if is_current_unit and not job.is_waiting else "queued"
        if reported_state in ("failed", "never ran", "cancelled"):
            return entry["state"]
        # SLURM forgets a job minutes after it ends, so the start file is the lasting evidence that the job started.
        has_started = (
            reported_state or Path(entry["start_file"]).exists() or (job and job.state != "CANCELLED")
        )
        if not has_started:
            parent_states = {
                self.infer_state(self.latest[key])
                for key in entry.get("needs", ())
                if key in self.latest
            }
            return "never ran" if parent_states & {"failed", "never ran"} else "cancelled"
        if job and job.state == "CANCELLED":
            return "cancelled"
        if reported_state != "running" and entry.get("task") in self._tasks_that_reported:
            return "cancelled" if reported_state == "queued" and not job else "never ran"
        return "failed"


class JobLog:
    """Reads and appends to the job log of one results folder."""

    def __init__(self, base_save_dir: Path, slurm_task: str | None = None) -> None:
        """Open the tree's log. If this process is a SLURM job, `slurm_task` is that job's name in the log."""
        self.path = base_save_dir / "jobs.journal"
        self.tree = str(base_save_dir.resolve())
        self.slurm_task = slurm_task

    @cached_property
    def _writer_fields(self) -> JsonObject:
        """The fields that identify this process in the entries that it writes."""
        if self.slurm_task:
            return {"task": self.slurm_task}
        started = psutil.Process().create_time()
        return {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "tree": self.tree}

    def record(
        self, units: Iterable[Unit], state: UnitState, logged: bool, status: int | None = None
    ) -> None:
        """Record the state of units that this process runs. If it dies, readers infer their final state."""
        common_fields = (
            self._writer_fields | {"state": state} | ({} if status is None else {"status": status})
        )
        entries = [
            common_fields | {"key": unit.key, "log": str(unit.log_path) if logged else None}
            for unit in units
        ]
        self._append(
            [entry | {"batch": entries[0]["key"]} for entry in entries]
            if state == "running"
            else entries
        )

    def record_submitted(
        self, tasks: Iterable[SlurmTask], slurm_name: str, cluster: str | None = None
    ) -> None:
        """Record which SLURM job each unit was submitted in."""
        entries = []
        for task in tasks:
            job_fields: JsonObject = {
                "slurm_id": task.slurm_id,
                "slurm_name": slurm_name,
                "task": task.name,
                "tree": self.tree,
                "start_file": str(task.start_file),
                "log": str(task.log_path),
                "cluster": cluster,
            }
            for unit in task.units:
                unit_fields = {
                    "key": unit.key,
                    "needs": list(map(unit.make_key, unit.needs)),
                    "packed": len(task.units) > 1,
                }
                if unit.step == Step.TEST_CASES:
                    unit_fields |= {
                        "output": str(unit.output),
                        "behaviors": str(unit.options.behaviors_path),
                    }
                entries.append(job_fields | unit_fields)
        self._append(entries)

    def _append(self, entries: list[JsonObject]) -> None:
        if entries:
            with hold_lock(self.path):
                append_entries(self.path, entries)

    def read_attempts(self) -> dict[str, UnitAttempt]:
        """Return the latest attempt at each unit, by the unit's key."""
        log_state, attempts = _LogState(self), {}
        for key, entry in log_state.latest.items():
            job = log_state.find_slurm_job(entry)
            attempts[key] = UnitAttempt(
                state=log_state.infer_state(entry),
                log_path=entry["log"],
                slurm_id=entry.get("slurm_id"),
                cluster=entry.get("cluster"),
                parents=tuple(entry.get("needs", ())),
                reason=job.reason if job and job.is_waiting else None,
                batch=entry.get("batch"),
                output=entry.get("output"),
                behaviors_path=entry.get("behaviors"),
            )
        return attempts

    def read_statuses(
        self, any_unit: Unit, dependencies: Collection[str], job_units: Collection[str]
    ) -> dict[str, int]:
        """Return the recorded exit statuses by unit name, without querying SLURM.

        `dependencies` names units of other jobs. `job_units` names units of this job, whose statuses count only if this
        job recorded them. `any_unit` is any unit of the same plan, and is used to turn names into keys.
        """
        latest, statuses = _LogState(self).latest, {}
        for name in (*dependencies, *job_units):
            entry = latest.get(any_unit.make_key(name), {})
            if "status" in entry and (name in dependencies or entry.get("task") == self.slurm_task):
                statuses[name] = entry["status"]
            elif name in dependencies and not {"task", "started"} & entry.keys():
                # No run will report on this unit, so it counts as done. The next step checks its own input.
                statuses[name] = 0
        return statuses

    def cancel(self) -> tuple[int, list[str]]:
        """Cancel this tree's SLURM jobs, and end its local runs.

        Return how many were stopped, and the names of other machines on which a run is still active.
        """
        log_state = _LogState(self)
        # This maps each cluster to its active job IDs. The inner dictionaries serve as ordered sets.
        active: dict[str | None, dict[str, None]] = defaultdict(dict)
        for entry in log_state.submitted:
            if (job := log_state.find_slurm_job(entry)) and job.is_active:
                active[entry.get("cluster")][entry["slurm_id"]] = None
        for cluster, slurm_ids in active.items():
            client.cancel(list(slurm_ids), cluster)

        driver_entries = [
            entry
            for entry in log_state.latest.values()
            if "pid" in entry and log_state.infer_state(entry) in ACTIVE
        ]
        # A process is ended only if its start time was recorded, because its ID may have been reused.
        local_entries = [
            entry
            for entry in driver_entries
            if entry["host"] == socket.gethostname() and "started" in entry
        ]
        drivers = list(
            filter(
                None, {log_state.find_driver(entry["pid"], entry["started"]) for entry in local_entries}
            )
        )
        for driver in drivers:
            driver.terminate()
        for entry in {entry["pid"]: entry for entry in local_entries}.values():
            while _find_process(entry["pid"], entry["started"]):
                time.sleep(0.1)
        self._append([entry | {"state": "cancelled"} for entry in local_entries])
        other_hosts = {entry["host"] for entry in driver_entries} - {
            entry["host"] for entry in local_entries
        }
        return sum(map(len, active.values())) + len(drivers), sorted(other_hosts)
