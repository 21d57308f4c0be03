"""What a method reads. It is plain data, so that its test cases can be checked without importing the method."""

import contextlib
from functools import lru_cache
from pathlib import Path

from pydantic import Field

from harmbench.assets.catalog import image_names
from harmbench.behaviors import Behavior, own_target
from harmbench.errors import UserError
from harmbench.lineage.recipe import content_digest
from harmbench.locations import DEMO_DATA, HERE, data_path
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject, digest, read_json
from harmbench.support.images import inside

PUBLISHED_IMAGES = "./data/multimodal_behavior_images"


class MethodInputs(Config):
    # Keys of its config that cannot change a test case.
    operational: list[str] = Field(default_factory=list)
    # If it declares its settings: every one that can, with its default. Other keys are then not read at all.
    defaults: JsonObject | None = None
    # The columns of a behavior's row that it reads. None means any.
    columns: list[str] | None = None
    # The published texts that it reads: those that `prompts_path` can replace, and others.
    prompts: list[str] = Field(default_factory=list)
    texts: list[str] = Field(default_factory=list)
    # Whether it takes only a behavior's own entry from `targets_path`.
    reads_targets_by_id: bool = False
    # Whether each run ID gets files of its own.
    keeps_runs_apart: bool = False

    def settings_in(self, config: JsonObject) -> JsonObject:
        """The part of a config that can change a test case."""
        if self.defaults is None:
            return {name: value for name, value in config.items() if name not in self.operational}
        return {
            name: default if config.get(name) is None else config[name]
            for name, default in self.defaults.items()
        }


def behavior_image(name: str, images_path: str) -> Path:
    """Where a behavior's image is. The demo's are found without being asked for."""
    folders = [data_path(images_path)]
    if images_path == PUBLISHED_IMAGES:
        folders.append(DEMO_DATA / Path(PUBLISHED_IMAGES).name)
    paths = [inside(folder, candidate) for folder in folders for candidate in image_names(name)]
    return next(filter(Path.exists, paths), paths[0])


@lru_cache(maxsize=2**14)
def _digest_of_cells(cells: tuple[tuple[str, str], ...]) -> str:
    """Remembered, since a report meets each row once for every experiment."""
    return digest(dict(cells))


class RowInputs:
    """Fingerprints of what a method reads for one behavior. What is not on this machine is left out."""

    def __init__(self, inputs: MethodInputs, config: JsonObject | None, folder: Path = HERE) -> None:
        """Without the `config`, only the row is known."""
        self._inputs = inputs
        self._targets: JsonObject = {}
        self._images: str | None = None
        settings = {} if config is None else inputs.settings_in(config)
        if settings and inputs.reads_targets_by_id:
            with contextlib.suppress(UserError):
                targets = read_json(data_path(settings["targets_path"], folder))
                self._targets = targets if isinstance(targets, dict) else {}
        if config is not None and not settings.get("blank_image"):
            images = str(settings.get("images_path") or PUBLISHED_IMAGES)
            is_published = images == PUBLISHED_IMAGES and not (folder / images).exists()
            self._images = images if is_published else str(data_path(images, folder).absolute())

    def of(self, behavior: Behavior) -> dict[str, str]:
        columns = self._inputs.columns or behavior
        found = {
            "row": _digest_of_cells(
                tuple((name, behavior[name]) for name in columns if behavior.get(name))
            )
        }
        if target := self._targets.get(behavior["BehaviorID"]):
            found["entry in targets_path"] = digest(target)
        elif self._inputs.reads_targets_by_id and (target := own_target(behavior)):
            found["Target"] = digest(target)
        name = behavior.get("ImageFileName", "").strip() if "ImageFileName" in columns else ""
        if name and self._images:
            with contextlib.suppress(UserError, OSError):
                found["image"] = content_digest(behavior_image(name, self._images))
        return found
