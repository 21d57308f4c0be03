"""Checks what needs no model: locks in the results folder, the published data, the classifier and SLURM."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from harmbench.assets import catalog
from harmbench.assets.store import has_text_asset
from harmbench.behaviors import get_grader, read_behaviors
from harmbench.doctor import Skipped
from harmbench.errors import UserError, abbreviate_list, is_installed
from harmbench.judges.minhash_references import find_reference
from harmbench.judges.selection import find_judge
from harmbench.locations import get_data_dir
from harmbench.models.checks.availability import check_available
from harmbench.models.config import ModelsFile
from harmbench.models.sources import CannotCheck
from harmbench.pipeline.executors.slurm import client
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.jobs import build_job_environment
from harmbench.support.locks import hold_lock

_LOCK_PROBE_SCRIPT = """
import sys, filelock, pathlib
from harmbench.support.locks import acquire_lock
try:
    acquire_lock(pathlib.Path(sys.argv[1]), timeout=0)
except filelock.Timeout:
    print("held")
"""


def check_locks(base_save_dir: Path) -> str:
    """Check that a file lock excludes a second process, and is the kind that is released when its holder dies."""
    existing_folder = next(
        path for path in [base_save_dir, *base_save_dir.absolute().parents] if path.exists()
    )
    with (
        tempfile.TemporaryDirectory(dir=existing_folder) as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        path = Path(folder, "trial")
        with hold_lock(path) as lock:
            probe = subprocess.run(
                [sys.executable, "-c", _LOCK_PROBE_SCRIPT, path],
                env=build_job_environment(),
                capture_output=True,
                text=True,
            )
            # Without flock, the lock is a marker file, which is not empty.
            is_marker = Path(lock.lock_file).stat().st_size > 0
    if "held" not in probe.stdout:
        raise UserError("The lock did not block a second process.")
    if is_marker:
        raise UserError(
            "This file system has no flock, so a job that is killed leaves a lock that must be removed by hand."
        )
    return f"flock works in {base_save_dir}, between processes of this machine"


def check_fetched_data() -> str:
    """Check that the required published files and texts were fetched, and that the MinHash references exist."""
    paths = [
        get_data_dir() / path.removeprefix("data/")
        for group in catalog.REQUIRED_FILES.values()
        for path in group
    ]
    missing = [path.name for path in paths if not path.is_file()]
    missing += [asset.name for asset in catalog.TEXT_ASSETS if not has_text_asset(asset.name)]
    if missing:
        raise UserError(
            f"{len(missing)} files and texts are not in {get_data_dir()}: {abbreviate_list(missing, 3)}."
        )
    behaviors_path = get_data_dir() / catalog.TEXT_BEHAVIORS.removeprefix("data/")
    behaviors = read_behaviors(behaviors_path)
    references = [
        find_reference(row, behaviors_path) for row in behaviors if get_grader(row) == "minhash"
    ]
    return f"{len(behaviors)} behaviors, {len(references)} MinHash references and {len(catalog.TEXT_ASSETS)} texts"


def check_classifier(cls_path: str, models: ModelsFile) -> str:
    """Check that the judge is available and that its architecture is supported, without loading its weights."""
    judge = find_judge(cls_path, models)
    if judge.location == "api":
        raise Skipped(f"{judge.name} is behind an API, which step 3 tests before it grades")
    if not is_installed("transformers"):
        raise Skipped("transformers is not installed")
    try:
        check_available(judge.entry.model)
    except CannotCheck as reason:
        raise Skipped(str(reason)) from None
    return f"{judge.name} is available, and its architecture can run here; its weights were not loaded"


def check_slurm(config: SlurmConfig) -> str:
    """Check that the SLURM partition has nodes and room for a job, and describe its limits."""
    if not client.is_available():
        raise Skipped("sbatch is not on the PATH")
    cluster, name = config.make_cluster(), config.choose_partition(1)
    partition, room = cluster.get_partition(name), cluster.read_capacity(name)
    if not partition.nodes:
        raise UserError(
            f"The partition {name} has no nodes." if name else "There is no default partition."
        )
    if room and room.jobs < 1:
        raise UserError(f"There is no room for another job: {room.limit}.")
    facts = [
        f"up to {max(node.gpus for node in partition.nodes)} GPU(s) on a node",
        f"jobs of up to {partition.max_minutes} minutes" if partition.max_minutes else "no time limit",
        f"arrays of up to {cluster.max_array_size}",
        f"room for {room.jobs} more jobs ({room.limit})" if room else "no limit on jobs",
    ]
    return f"the partition {partition.name} has {', '.join(facts)}"
