"""Records where an output's inputs were found, so that a later command can read them again.

Locations are never compared, so moving a file does not make an output stale.
"""

import os
from pathlib import Path
from typing import Self

from pydantic import Field

from harmbench.runs.layout import find_default_input
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject, StrPath


def make_path_portable(path: StrPath) -> str:
    """Return the path relative to the working folder if it is inside that folder, and absolute otherwise.

    A relative path stays valid when the working folder is moved or copied.
    """
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


class InputLocations(Config):
    """Holds the paths and names that are needed to find an output's inputs. The manifest stores it as "origin"."""

    # `folder` is the working folder, from which every relative path starts. `output` is the output's own path.
    folder: str = ""
    output: str = ""
    # These list the step's input files and behavior files, with the most recent last. If `inputs` is empty, the input
    # is in its usual place in the results folder.
    inputs: list[str] = Field(default_factory=list)
    behaviors_paths: list[str] = Field(default_factory=list)
    # For results, this maps each of `behaviors_paths` to the fingerprints of its rows, keyed by behavior ID. They
    # stand in for a file that is no longer available.
    behavior_rows: dict[str, dict[str, str]] = Field(default_factory=dict)
    models_file: str | None = None
    # `added_models` holds the model entries that are in no models file. `references` says how to name them with
    # --models, for those that can be named.
    added_models: JsonObject = Field(default_factory=dict)
    references: dict[str, str] = Field(default_factory=dict)
    # This is the name of the target model, the judge or the experiment, depending on the step.
    name: str | None = None
    method_config: str | None = None
    method_overrides: JsonObject = Field(default_factory=dict)
    # These flags of the run_pipeline command are kept to tell the user how to run it again.
    pipeline: dict[str, str] = Field(default_factory=dict)

    def with_output(self, output: Path, **fields: object) -> Self:
        """Return a copy for an output that is being made in the current folder, with any further fields set."""
        return self.model_copy(
            update={"folder": os.getcwd(), "output": make_path_portable(output), **fields}
        )

    def merge_with_earlier(self, earlier: "InputLocations") -> Self:
        """Return a copy that also lists the files that earlier runs read for the same output."""

        earlier_folder = earlier.find_working_folder(Path(self.folder, self.output))

        def rebase(path: str) -> str:
            return make_path_portable(earlier_folder / path)

        def merge_paths(old: list[str], new: list[str]) -> list[str]:
            return [path for path in map(rebase, old) if path not in new] + new

        earlier_rows = {rebase(path): rows for path, rows in earlier.behavior_rows.items()}
        return self.model_copy(
            update={
                "inputs": merge_paths(earlier.inputs, self.inputs) if self.inputs else [],
                "behaviors_paths": merge_paths(earlier.behaviors_paths, self.behaviors_paths),
                "behavior_rows": earlier_rows | self.behavior_rows,
            }
        )

    def find_working_folder(self, output_path: Path) -> Path:
        """Return the folder from which the recorded relative paths start, given where the output is now.

        This is the recorded folder, unless the output was moved or copied together with its configs or inputs.
        """
        recorded_parts, current_parts = Path(self.output).parts, Path(os.path.abspath(output_path)).parts
        if (
            recorded_parts
            and not os.path.isabs(self.output)
            and current_parts[-len(recorded_parts) :] == recorded_parts
        ):
            new_folder = Path(*current_parts[: -len(recorded_parts)])
            input_paths = filter(
                None, [self.models_file, self.method_config, *self.behaviors_paths, *self.inputs]
            )
            if any((new_folder / path).exists() for path in input_paths if not os.path.isabs(path)):
                return new_folder
        return Path(self.folder)

    def find_input_files(self, output_path: Path) -> list[Path]:
        """Return the files that the output was made from, with the most recent last."""
        folder = self.find_working_folder(output_path)
        return [folder / name for name in self.inputs] or list(
            filter(None, [find_default_input(output_path)])
        )
