"""Records how long units take in a results folder, and reads those records back as rates."""

import functools
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harmbench.pipeline.units import Resources
from harmbench.runs.journal import append_entries, read_entries
from harmbench.support.files import JsonObject, digest
from harmbench.support.locks import hold_lock
from harmbench.support.meter import Meter

FILE_NAME = "timings.journal"
_CPU = "a CPU"


@functools.cache
def read_device_name() -> str:
    """Return the model name of this process's first GPU, or say that it is a CPU, without initializing CUDA."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first_gpu and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        # Under SLURM's cgroups, CUDA_VISIBLE_DEVICES and nvidia-smi may number the GPUs differently, so the query is
        # repeated without an ID if it fails.
        for command in ([*query, f"--id={first_gpu}"], query):
            result = subprocess.run(command, capture_output=True, text=True)
            if not result.returncode and result.stdout.strip():
                return result.stdout.splitlines()[0].strip()
    return "an unknown GPU" if first_gpu and "CUDA_VISIBLE_DEVICES" in os.environ else _CPU


def build_load_kind(resources: Resources) -> str:
    """Return the key under which the time to load these models is recorded."""
    return f"load {digest([resources.step, resources.loads, resources.family])}"


def record_batch(
    path: Path, kinds: Mapping[str, str], loading_kind: str, num_gpus: int, seconds: float, meter: Meter
) -> None:
    """Append the time that a batch took to the timings file.

    `kinds` maps each output path to its unit's kind. The time is divided among the outputs in proportion to their rows.
    `loading_kind` is the key for the time spent loading models, or "" if that should not be recorded.

    A batch that was interrupted counts too, because the batch that finishes its work will be that much shorter.
    """
    device_fields = {"device": read_device_name() if num_gpus else _CPU, "num_gpus": num_gpus}
    total_rows, work_seconds = sum(meter.rows.values()), seconds - meter.load_seconds
    entries = []
    for output, kind in kinds.items():
        share = meter.rows[Path(output)] / total_rows if total_rows else 1 / len(kinds)
        entries.append(
            {"kind": kind, "seconds": work_seconds * share, "behaviors": meter.items[Path(output)]}
        )
    if loading_kind:
        entries.append({"kind": loading_kind, "seconds": meter.load_seconds, "behaviors": 1})
    with hold_lock(path):
        append_entries(path, (entry | device_fields for entry in entries))


def format_duration(hours: float) -> str:
    """Format a duration in round figures, such as "3 days" or "40 minutes", as suits an estimate."""
    for name, hours_each in (("days", 24), ("hours", 1), ("minutes", 1 / 60)):
        if hours >= 2 * hours_each:
            return f"{hours / hours_each:,.0f} {name}"
    return f"{hours * 3600:.0f} seconds"


class Rate(NamedTuple):
    """Holds the seconds that one behavior or one load has taken, and the device that this was measured on."""

    seconds: float
    device: str


def read_rates(base_save_dir: Path) -> dict[str, Rate]:
    """Return the rate of each kind of work that was timed in a results folder, on the device that was used last."""
    by_kind: dict[str, list[JsonObject]] = defaultdict(list)
    for entry in read_entries(base_save_dir / FILE_NAME, ["kind", "seconds", "behaviors", "device"]):
        by_kind[entry["kind"]].append(entry)
    rates = {}
    for kind, entries in by_kind.items():
        device = entries[-1]["device"]
        on_last_device = [entry for entry in entries if entry["device"] == device]
        if num_behaviors := sum(entry["behaviors"] for entry in on_last_device):
            rates[kind] = Rate(sum(entry["seconds"] for entry in on_last_device) / num_behaviors, device)
    return rates
