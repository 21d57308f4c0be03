"""A record of the units that were started, from which jobs, --status and a rerun learn what became of them."""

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
from harmbench.support.files import JsonObject
from harmbench.support.locks import locked

UnitState = Literal["queued", "running", "ended", "failed", "never ran", "cancelled"]
ACTIVE: tuple[UnitState, ...] = ("queued", "running")


@dataclass(frozen=True)
class UnitAttempt:
    """The latest try at a unit."""

    state: UnitState
    log_path: str | None = None
    slurm_id: str | None = None
    cluster: str | None = None
    # The keys of the units that it waits for.
    parents: tuple[str, ...] = ()
    # Why SLURM has not started it.
    reason: str | None = None
    # The key of the first unit among those that it runs together with.
    batch: str | None = None


@dataclass(frozen=True)
class SlurmTask:
    """One job, as it was handed to SLURM."""

    name: str
    units: list[Unit]
    slurm_id: str
    # Made as soon as the job starts.
    start_file: Path
    log_path: Path


def _process(pid: int, started: float | None) -> psutil.Process | None:
    """None if it has ended, even if its ID has been given to another."""
    try:
        process = psutil.Process(pid)
        is_same = started is None or abs(process.create_time() - started) < 2
        return process if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


class _Snapshot:
    """The ledger's entries, set against SLURM's queue and this machine's processes."""

    def __init__(self, job_log: "JobLog") -> None:
        self._tree = job_log.tree
        self.driver_of = cache(_process)
        self._queue_of = cache(client.read_jobs)
        self.latest: dict[str, JsonObject] = {}
        self.submitted: list[JsonObject] = []
        # A job may report before its submission is noted, so the two are kept apart and then joined.
        reported: dict[tuple[str, str], JsonObject] = {}
        for entry in map(legacy.upgrade_job_log_entry, read_entries(job_log.path, ["key", "log"])):
            if "task" in entry and "slurm_id" not in entry:
                reported[entry["task"], entry["key"]] = entry
            else:
                self.latest[entry["key"]] = entry
                self.submitted += [entry] if "slurm_id" in entry else []
        self._tasks_heard_from = {task for task, _ in reported}
        for key, entry in self.latest.items():
            self.latest[key] = entry | reported.get((entry.get("task", ""), key), {})

    def is_ours(self, entry: JsonObject) -> bool:
        """A copy of a tree has its ledger, but not its jobs."""
        return entry.get("tree", self._tree) == self._tree

    def slurm_job(self, entry: JsonObject) -> QueuedJob | None:
        if "slurm_id" not in entry or not self.is_ours(entry):
            return None
        return self._queue_of(entry.get("cluster")).get((entry["slurm_id"], entry["slurm_name"]))

    def state(self, entry: JsonObject) -> UnitState:
        if "slurm_id" in entry:
            return self._slurm_state(entry)
        state: UnitState = entry["state"]
        is_here = entry["host"] == socket.gethostname()
        if state in ACTIVE and (
            not self.is_ours(entry)
            or (is_here and not self.driver_of(entry["pid"], entry.get("started")))
        ):
            return "failed" if state == "running" else "never ran"
        return state

    def _slurm_state(self, entry: JsonObject) -> UnitState:
        job, reported = self.slurm_job(entry), entry.get("state")
        if "status" in entry:
            return entry["state"]
        if job and job.is_active:
            is_at_it = reported == "running" or (reported is None and not entry.get("packed"))
            return "running" if is_at_it and not job.is_waiting else "queued"
        if reported in ("failed", "never ran", "cancelled"):
            return entry["state"]
        # SLURM forgets a job minutes after it ends, so each also leaves a file.
        mark = Path(entry["start_file"])
        if not (reported or mark.exists() or (job and job.state != "CANCELLED")):
            parents = {
                self.state(self.latest[key]) for key in entry.get("needs", ()) if key in self.latest
            }
            return "never ran" if parents & {"failed", "never ran"} else "cancelled"
        if job and job.state == "CANCELLED":
            return "cancelled"
        if reported != "running" and entry.get("task") in self._tasks_heard_from:
            return "cancelled" if reported == "queued" and not job else "never ran"
        return "failed"


class JobLog:
    def __init__(self, base_save_dir: Path, task: str | None = None) -> None:
        """`task` is the name of the SLURM job that this process is, if it is one."""
        self.path = base_save_dir / "jobs.journal"
        self.tree = str(base_save_dir.resolve())
        self.task = task

    @cached_property
    def _writer(self) -> JsonObject:
        if self.task:
            return {"task": self.task}
        started = psutil.Process().create_time()
        return {"host": socket.gethostname(), "pid": os.getpid(), "started": started, "tree": self.tree}

    def note(
        self, units: Iterable[Unit], state: UnitState, logged: bool, status: int | None = None
    ) -> None:
        """For units that this process runs. If it dies, readers work out what became of them."""
        shared = self._writer | {"state": state} | ({} if status is None else {"status": status})
        entries = [
            shared | {"key": unit.key, "log": str(unit.log_path) if logged else None} for unit in units
        ]
        self._append(
            [entry | {"batch": entries[0]["key"]} for entry in entries]
            if state == "running"
            else entries
        )

    def note_submitted(
        self, tasks: Iterable[SlurmTask], slurm_name: str, cluster: str | None = None
    ) -> None:
        entries = []
        for task in tasks:
            shared: JsonObject = {
                "slurm_id": task.slurm_id,
                "slurm_name": slurm_name,
                "task": task.name,
                "tree": self.tree,
            }
            shared |= {"start_file": str(task.start_file), "log": str(task.log_path), "cluster": cluster}
            for unit in task.units:
                own = {
                    "key": unit.key,
                    "needs": list(map(unit.key_of, unit.needs)),
                    "packed": len(task.units) > 1,
                }
                entries.append(shared | own)
        self._append(entries)

    def _append(self, entries: list[JsonObject]) -> None:
        if entries:
            with locked(self.path):
                append_entries(self.path, entries)

    def attempts(self) -> dict[str, UnitAttempt]:
        """By unit key."""
        snapshot, attempts = _Snapshot(self), {}
        for key, entry in snapshot.latest.items():
            job = snapshot.slurm_job(entry)
            attempts[key] = UnitAttempt(
                state=snapshot.state(entry),
                log_path=entry["log"],
                slurm_id=entry.get("slurm_id"),
                cluster=entry.get("cluster"),
                parents=tuple(entry.get("needs", ())),
                reason=job.reason if job and job.is_waiting else None,
                batch=entry.get("batch"),
            )
        return attempts

    def statuses(self, scope_of: Unit, needed: Collection[str], own: Collection[str]) -> dict[str, int]:
        """By name, the exit statuses of those that have one. This asks nothing of SLURM."""
        latest, found = _Snapshot(self).latest, {}
        for name in (*needed, *own):
            entry = latest.get(scope_of.key_of(name), {})
            if "status" in entry and (name in needed or entry.get("task") == self.task):
                found[name] = entry["status"]
            elif name in needed and not {"task", "started"} & entry.keys():
                found[name] = 0  # no run of ours reports on it, and the step itself checks its input
        return found

    def cancel(self) -> tuple[int, list[str]]:
        """End this tree's jobs. Returns how many, and the other machines on which it still has a run."""
        snapshot = _Snapshot(self)
        # Ordered sets of job IDs, by cluster.
        active: dict[str | None, dict[str, None]] = defaultdict(dict)
        for entry in snapshot.submitted:
            if (job := snapshot.slurm_job(entry)) and job.is_active:
                active[entry.get("cluster")][entry["slurm_id"]] = None
        for cluster, slurm_ids in active.items():
            client.cancel(list(slurm_ids), cluster)

        driven = [
            one for one in snapshot.latest.values() if "pid" in one and snapshot.state(one) in ACTIVE
        ]
        # Without its start time, a process could be another's.
        here = [
            entry for entry in driven if entry["host"] == socket.gethostname() and "started" in entry
        ]
        drivers = list(
            filter(None, {snapshot.driver_of(entry["pid"], entry["started"]) for entry in here})
        )
        for driver in drivers:
            driver.terminate()
        for entry in {entry["pid"]: entry for entry in here}.values():
            while _process(entry["pid"], entry["started"]):
                time.sleep(0.1)
        self._append([entry | {"state": "cancelled"} for entry in here])
        return sum(map(len, active.values())) + len(drivers), sorted(
            {entry["host"] for entry in driven} - {one["host"] for one in here}
        )
