"""Where configs and data are, in a checkout and in an installed package."""

import os
import shlex
import shutil
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
CHECKOUT = None if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_SHIPPED = CHECKOUT or _PACKAGE / "bundled"

SHIPPED_CONFIGS = _SHIPPED / "configs"
DEMO_DATA = _SHIPPED / "data" / "demo"
# Where relative paths start, unless they were recorded by a command that ran elsewhere.
HERE = Path()
MODELS_CONFIG = "model_configs/models.yaml"
PIPELINE_CONFIG = "pipeline_configs/run_pipeline.yaml"


def data_dir() -> Path:
    """The folder that downloads go to."""
    if chosen := os.environ.get("HARMBENCH_DATA"):
        return Path(chosen).expanduser()
    if CHECKOUT:
        return CHECKOUT / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harmbench"


def config_path(relative: str, folder: Path = HERE) -> Path:
    """A file in ./configs, where the original looks, or else the one that we ship."""
    local = folder / "configs" / relative
    return local if local.exists() else SHIPPED_CONFIGS / relative


def memory_dir() -> Path:
    """Where what has been worked out from large files is kept. It is safe to delete."""
    return data_dir() / ".digests"


def data_path(path: str | os.PathLike[str], folder: Path = HERE) -> Path:
    """The path as given, except that an absent `./data/...` means the same file among the downloads."""
    path = Path(path)
    if path.parts[:1] == ("data",) and not (folder / path).exists():
        root = DEMO_DATA.parent if path.parts[1:2] == (DEMO_DATA.name,) else data_dir()
        return root.joinpath(*path.parts[1:])
    return folder / path


def command_for(script_name: str, folder: Path = HERE) -> list[str]:
    """How to run one of scripts/ from the folder, for messages."""
    if not CHECKOUT:
        return ["harmbench", script_name]
    script = CHECKOUT / "scripts" / f"{script_name}.py"
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    return [python, str(script.relative_to(CHECKOUT) if folder.resolve() == CHECKOUT else script)]


class FetchAdvice(str):
    """As an error's remedy, it marks the error as one that a fetch would cure."""


def fetch_advice() -> FetchAdvice:
    """The sentence that tells a user how to get the published data."""
    return FetchAdvice(f"To get the published data, run: {shlex.join(command_for('fetch_data'))}")
