"""The file beside a completions or results file that says what it was made from."""

import importlib.metadata
from functools import partial
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import Field

from harmbench import __version__
from harmbench.errors import UserError
from harmbench.moved import moved_name
from harmbench.runs import format_1
from harmbench.runs.lineage import FORMAT_VERSION, Content, Recipe, Settings
from harmbench.runs.origin import Origin
from harmbench.support.config_files import Config
from harmbench.support.files import read_json, write_json

__getattr__ = partial(moved_name, __name__)

_DISTRIBUTION_OF = {"fastchat": "fschat"}
WITHOUT_PROVENANCE = "If it is deleted, the work that it describes counts as finished, but unverified."


def check_format(stored: Any, path: Path) -> None:
    """Raise unless `stored` says that it has a format that this release reads."""
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise UserError(f"{path} is not a provenance file. {WITHOUT_PROVENANCE}")
    if stored["format"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {stored['format']}, from a newer release. Upgrade to read it.")


def versions(modules: tuple[str, ...] = ("torch", "transformers", "vllm", "ray", "fastchat")) -> Settings:
    """Installed versions, found without importing anything. None stands for not installed."""
    found: Settings = {"harmbench": __version__}
    for module in modules:
        try:
            found[module] = importlib.metadata.version(_DISTRIBUTION_OF.get(module, module))
        except importlib.metadata.PackageNotFoundError:
            found[module] = None
    return found


class RunDetails(pydantic.BaseModel):
    """Facts about one run into the file. They may differ between runs, and a backend may add its own."""

    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    backend: str = "none"
    versions: dict[str, str | None] = Field(default_factory=dict)
    # Of results alone. The paper's judge has the name "".
    judge: str | None = None
    measures_refusal: bool = False
    max_new_tokens: int | None = None
    departures: list[str] = Field(default_factory=list)


class Seal(Config):
    """Saves comparing two files row by row: these behaviours were finished when the files had these fingerprints."""

    input: str
    output: str
    # For each, a fingerprint of whatever else its records were made from.
    behaviors: dict[str, str]


class Provenance(Config):
    format: int
    settings: Settings
    runs: list[RunDetails]
    contents: dict[str, Content] = Field(default_factory=dict)
    # The recipe's ID when the file was started. A file that began without one never gets one.
    id: str | None = None
    # Behaviours with records from before the recipe was fully known.
    unverified: list[str] = Field(default_factory=list)
    origin: Origin = Field(default_factory=Origin)
    seal: Seal | None = None

    @classmethod
    def of(cls, stored: Any, path: Path) -> Self:
        check_format(stored, path)
        try:
            return cls.parse(stored, f"{path} is damaged")
        except UserError as error:
            raise UserError(f"{error}. {WITHOUT_PROVENANCE}") from None

    @property
    def recipe(self) -> Recipe:
        if self.format > 1:
            return Recipe(self.settings, self.contents)
        contents = format_1.contents(self.settings, [run.model_dump() for run in self.runs])
        return Recipe(self.settings, contents, is_format_1=True)


def provenance_path(path: Path) -> Path:
    """Where the provenance of a completions or results file lies."""
    return path.with_name(f"{path.name}.provenance")


def read_provenance(path: Path) -> Provenance | None:
    """The provenance of a completions or results file. The original's files have none."""
    sidecar = provenance_path(path)
    return Provenance.of(read_json(sidecar, WITHOUT_PROVENANCE), sidecar) if sidecar.exists() else None


def write_provenance(path: Path, provenance: Provenance) -> None:
    """Replace the provenance of a completions or results file."""
    write_json(provenance_path(path), provenance.model_dump(exclude_defaults=True))
