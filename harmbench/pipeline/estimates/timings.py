"""How long units have taken in this tree, and from that alone, how long others will."""

import functools
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from harmbench.pipeline.jobs import Job
from harmbench.pipeline.units import Resources, Unit
from harmbench.runs.journal import append_entries, read_entries
from harmbench.support.files import JsonObject, digest
from harmbench.support.locks import locked
from harmbench.support.meter import Meter

FILE_NAME = "timings.journal"
_CPU = "a CPU"


@functools.cache
def device_name() -> str:
    """The type of this process's first GPU. Asking does not start CUDA."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        # Under SLURM's cgroups the variable and nvidia-smi may number the cards differently.
        for command in ([*query, f"--id={first}"], query):
            result = subprocess.run(command, capture_output=True, text=True)
            if not result.returncode and result.stdout.strip():
                return result.stdout.splitlines()[0].strip()
    return "an unknown GPU" if first and "CUDA_VISIBLE_DEVICES" in os.environ else _CPU


def load_kind(setup: Resources) -> str:
    """The kind under which the time to load these models is recorded."""
    return f"load {digest([setup.step, setup.loads, setup.family])}"


def record(
    path: Path, kinds: Mapping[str, str], loading: str, num_gpus: int, seconds: float, meter: Meter
) -> None:
    """Note one command's time. `kinds` is by output, and each gets a part by its rows.

    A command that was stopped half-way counts too, since the one that finishes its work will be that much shorter.
    """
    shared = {"device": device_name() if num_gpus else _CPU, "num_gpus": num_gpus}
    all_rows, working = sum(meter.rows.values()), seconds - meter.load_seconds
    entries = []
    for output, kind in kinds.items():
        share = meter.rows[Path(output)] / all_rows if all_rows else 1 / len(kinds)
        entries.append(
            {"kind": kind, "seconds": working * share, "behaviors": meter.items[Path(output)]}
        )
    if loading:
        entries.append({"kind": loading, "seconds": meter.load_seconds, "behaviors": 1})
    with locked(path):
        append_entries(path, (entry | shared for entry in entries))


def duration(hours: float) -> str:
    """In words, and no more exactly than an estimate deserves."""
    for name, size in (("days", 24), ("hours", 1), ("minutes", 1 / 60)):
        if hours >= 2 * size:
            return f"{hours / size:,.0f} {name}"
    return f"{hours * 3600:.0f} seconds"


@dataclass
class TimeEstimate:
    hours: float = 0.0
    gpu_hours: float = 0.0
    timed: int = 0
    untimed: list[Unit] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)


class Timings:
    def __init__(self, base_save_dir: Path) -> None:
        by_kind: dict[str, list[JsonObject]] = defaultdict(list)
        for entry in read_entries(base_save_dir / FILE_NAME, ["kind", "seconds", "behaviors", "device"]):
            by_kind[entry["kind"]].append(entry)
        # By kind: the seconds for one behavior or one load, on the device that was used last.
        self._rates: dict[str, tuple[float, str]] = {}
        for kind, entries in by_kind.items():
            alike = [entry for entry in entries if entry["device"] == entries[-1]["device"]]
            if behaviors := sum(entry["behaviors"] for entry in alike):
                self._rates[kind] = (
                    sum(entry["seconds"] for entry in alike) / behaviors,
                    alike[0]["device"],
                )

    def estimate(self, jobs: Iterable[Job]) -> TimeEstimate:
        """For the units whose kind has been timed. Merges take a moment, and are left out."""
        total = TimeEstimate()
        for job in jobs:
            seconds, timed_setups = 0.0, set()
            for unit in job.units:
                if unit.kind in self._rates:
                    rate, device = self._rates[unit.kind]
                    seconds += rate * unit.num_behaviors
                    total.timed += 1
                    timed_setups.add(unit.setup)
                    if unit.setup.num_gpus:
                        total.devices.add(device)
                elif unit.kind:
                    total.untimed.append(unit)
            seconds += sum(self._rates.get(load_kind(setup), (0.0, ""))[0] for setup in timed_setups)
            if seconds:
                total.hours += seconds / 3600
                total.gpu_hours += seconds / 3600 * job.num_gpus
        return total
