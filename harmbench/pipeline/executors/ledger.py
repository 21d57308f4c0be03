"""A record of the jobs that were started, from which --status and a rerun learn what became of them."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harmbench.pipeline.executors import slurm_client
from harmbench.pipeline.jobs import Job
from harmbench.runs.journal import append_entries, read_entries
from harmbench.support.files import locked

State = Literal["queued", "running", "ended", "failed", "never ran"]
ACTIVE: tuple[State, ...] = ("queued", "running")


@dataclass(frozen=True)
class JobAttempt:
    """The latest try at a job."""

    state: State
    log_path: str | None = None
    slurm_id: str | None = None
    # The SLURM jobs that it waits for.
    parents: tuple[str, ...] = ()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _driver_state(entry: dict[str, Any]) -> State:
    state: State = entry["state"]
    if state in ACTIVE and entry["host"] == socket.gethostname() and not _is_alive(entry["pid"]):
        return "failed" if state == "running" else "never ran"
    return state


def _slurm_state(entry: dict[str, Any], queue: dict[tuple[str, str], str]) -> State:
    state = queue.get((entry["slurm_id"], entry["slurm_name"]))
    if state and state not in slurm_client.FINAL_STATES:
        return "queued" if state in slurm_client.WAITING_STATES else "running"
    # SLURM forgets a job minutes after it ends, so each job also leaves a file: empty, then its exit status.
    exit_file = Path(entry["exit_file"])
    if not exit_file.exists():
        return "never ran" if state in (None, "CANCELLED") else "failed"
    return "ended" if exit_file.read_text().strip() == "0" else "failed"


class Ledger:
    def __init__(self, base_save_dir: Path) -> None:
        self.path = base_save_dir / "jobs.journal"

    def note(self, jobs: Iterable[Job], state: State, logged: bool) -> None:
        """For jobs that this process runs. If it dies, readers work out what became of them."""
        shared = {"state": state, "host": socket.gethostname(), "pid": os.getpid()}
        self._append(shared | {"key": job.key, "log": str(job.log_path) if logged else None} for job in jobs)

    def note_submitted(self, tasks: dict[str, tuple[Job, Path]], slurm_name: str, parents: list[str]) -> None:
        """`tasks` maps each SLURM ID to its job and its exit file."""
        shared = {"slurm_name": slurm_name, "parents": parents}
        self._append(
            shared | {"key": job.key, "log": str(job.log_path), "slurm_id": slurm_id, "exit_file": str(exit_file)}
            for slurm_id, (job, exit_file) in tasks.items()
        )

    def _append(self, entries: Iterable[dict[str, Any]]) -> None:
        with locked(self.path):
            append_entries(self.path, entries)

    def attempts(self) -> dict[str, JobAttempt]:
        """By job key."""
        latest = {entry["key"]: entry for entry in read_entries(self.path, ["key", "log"])}
        queue = slurm_client.read_queue() if any("slurm_id" in entry for entry in latest.values()) else {}
        return {
            key: JobAttempt(
                _slurm_state(entry, queue) if "slurm_id" in entry else _driver_state(entry),
                entry["log"],
                entry.get("slurm_id"),
                tuple(entry.get("parents", ())),
            )
            for key, entry in latest.items()
        }
