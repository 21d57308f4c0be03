"""Locates the configs and the data, both in a checkout and in an installed package."""

import os
import shlex
import shutil
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# This is the root of the repository, or None if HarmBench was installed from a wheel.
CHECKOUT = None if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_SHIPPED = CHECKOUT or _PACKAGE / "bundled"

SHIPPED_CONFIGS = _SHIPPED / "configs"
DEMO_DATA = _SHIPPED / "data" / "demo"
DEMO_RUN_FILE = SHIPPED_CONFIGS / "runs" / "demo.yaml"
# Relative paths start here, unless they were recorded by a command that ran in another folder.
HERE = Path()
MODELS_CONFIG = "model_configs/models.yaml"
PIPELINE_CONFIG = "pipeline_configs/run_pipeline.yaml"


def get_data_dir() -> Path:
    """Return the folder that downloads are saved in."""
    if configured := os.environ.get("HARMBENCH_DATA"):
        return Path(configured).expanduser()
    if CHECKOUT:
        return CHECKOUT / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harmbench"


def find_config(relative: str, folder: Path = HERE) -> Path:
    """Return the path of a config in ./configs, where the original HarmBench looks, or else of the one that we ship."""
    local = folder / "configs" / relative
    return local if local.exists() else SHIPPED_CONFIGS / relative


def get_digest_cache_dir() -> Path:
    """Return the folder that caches values computed from large files, such as their hashes. It is safe to delete."""
    return get_data_dir() / ".digests"


def resolve_data_path(path: str | os.PathLike[str], folder: Path = HERE) -> Path:
    """Resolve a path against `folder`. A `./data/...` path that does not exist there is looked up in the downloads.

    A missing `./data/demo/...` path refers to the demo data that we ship.
    """
    path = Path(path)
    if path.parts[:1] == ("data",) and not (folder / path).exists():
        root = DEMO_DATA.parent if path.parts[1:2] == (DEMO_DATA.name,) else get_data_dir()
        return root.joinpath(*path.parts[1:])
    return folder / path


def build_script_command(script_name: str, folder: Path = HERE) -> list[str]:
    """Return the command that runs a script from scripts/ when typed in `folder`, for use in messages."""
    if not CHECKOUT:
        return ["harmbench", script_name]
    script = CHECKOUT / "scripts" / f"{script_name}.py"
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    return [python, str(script.relative_to(CHECKOUT) if folder.resolve() == CHECKOUT else script)]


def build_harmbench_command() -> list[str]:
    """Return the command that starts this installation's `harmbench`, for use in messages."""
    is_on_path = shutil.which("harmbench") == str(Path(sys.executable).with_name("harmbench"))
    return ["harmbench"] if is_on_path else [sys.executable, "-m", "harmbench"]


class FetchAdvice(str):
    """Marks an error's remedy, so that callers can tell that fetching the published data would fix the error."""


def get_fetch_advice() -> FetchAdvice:
    """Return the sentence that tells a user how to get the published data."""
    return FetchAdvice(
        f"To get the published data, run: {shlex.join(build_script_command('fetch_data'))}"
    )
