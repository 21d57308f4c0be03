"""Describes what a method reads, and fingerprints those inputs for each behavior.

The description is plain data, so that test cases can be checked without importing the method.
"""

import contextlib
from functools import lru_cache
from pathlib import Path

from pydantic import Field

from harmbench.assets.catalog import list_image_names
from harmbench.behaviors import Behavior, get_row_target
from harmbench.errors import UserError
from harmbench.lineage.recipe import digest_input_file
from harmbench.locations import DEMO_DATA, HERE, resolve_data_path
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject, digest, read_json
from harmbench.support.images import resolve_inside

PUBLISHED_IMAGES = "./data/multimodal_behavior_images"


class MethodInputs(Config):
    """Lists the settings, columns and files that a method's test cases depend on. It is stored in the manifest."""

    # These config keys cannot change a test case.
    operational: list[str] = Field(default_factory=list)
    # If the method declares its settings, this maps each one that can change a test case to its default. All other
    # config keys are then ignored.
    defaults: JsonObject | None = None
    # The method reads these columns of a behavior's row. None means that it may read any.
    columns: list[str] | None = None
    # These name the published texts that the method reads. `prompts_path` can replace the `prompts`, but not the
    # `texts`.
    prompts: list[str] = Field(default_factory=list)
    texts: list[str] = Field(default_factory=list)
    # This is true if the method reads only the behavior's own entry from `targets_path`.
    reads_targets_by_id: bool = False
    # This is true if each run ID gets its own files.
    keeps_runs_apart: bool = False

    def select_settings(self, config: JsonObject) -> JsonObject:
        """Return the settings in a method's config that can change a test case."""
        if self.defaults is None:
            return {name: value for name, value in config.items() if name not in self.operational}
        return {
            name: default if config.get(name) is None else config[name]
            for name, default in self.defaults.items()
        }


def find_behavior_image(name: str, images_path: str) -> Path:
    """Return the path of a behavior's image, or the path where it is expected if it does not exist.

    With the default `images_path`, the demo's images are searched too.
    """
    folders = [resolve_data_path(images_path)]
    if images_path == PUBLISHED_IMAGES:
        folders.append(DEMO_DATA / Path(PUBLISHED_IMAGES).name)
    paths = [
        resolve_inside(folder, candidate) for folder in folders for candidate in list_image_names(name)
    ]
    return next(filter(Path.exists, paths), paths[0])


@lru_cache(maxsize=2**14)
def _digest_cells(cells: tuple[tuple[str, str], ...]) -> str:
    """Fingerprint a row's cells. The result is cached, because a report sees each row once per experiment."""
    return digest(dict(cells))


class RowInputs:
    """Fingerprints what a method reads for each behavior: its row, its target text and its image.

    Inputs that are not available on this machine are left out.
    """

    def __init__(self, inputs: MethodInputs, config: JsonObject | None, folder: Path = HERE) -> None:
        """Read the targets file and locate the images. Without the method's `config`, only the row is known."""
        self._inputs = inputs
        self._targets: JsonObject = {}
        self._images_path: str | None = None
        settings = {} if config is None else inputs.select_settings(config)
        if settings and inputs.reads_targets_by_id:
            with contextlib.suppress(UserError):
                targets = read_json(resolve_data_path(settings["targets_path"], folder))
                self._targets = targets if isinstance(targets, dict) else {}
        if config is not None and not settings.get("blank_image"):
            images = str(settings.get("images_path") or PUBLISHED_IMAGES)
            is_published = images == PUBLISHED_IMAGES and not (folder / images).exists()
            self._images_path = (
                images if is_published else str(resolve_data_path(images, folder).absolute())
            )

    def fingerprint(self, behavior: Behavior) -> dict[str, str]:
        """Return a fingerprint of each input for this behavior. The keys are stored, and also appear in messages."""
        columns = self._inputs.columns or behavior
        fingerprints = {
            "row": _digest_cells(
                tuple((column, behavior[column]) for column in columns if behavior.get(column))
            )
        }
        if target := self._targets.get(behavior["BehaviorID"]):
            fingerprints["entry in targets_path"] = digest(target)
        elif self._inputs.reads_targets_by_id and (target := get_row_target(behavior)):
            fingerprints["Target"] = digest(target)
        image_name = behavior.get("ImageFileName", "").strip() if "ImageFileName" in columns else ""
        if image_name and self._images_path:
            with contextlib.suppress(UserError, OSError):
                fingerprints["image"] = digest_input_file(
                    find_behavior_image(image_name, self._images_path)
                )
        return fingerprints
