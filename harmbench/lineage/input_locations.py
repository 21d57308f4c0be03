"""Where an output's inputs were found, so that a later command can look at them again. It is never compared."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field

from harmbench.runs.layout import usual_input
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject, StrPath


def portable(path: StrPath) -> str:
    """Relative if it lies in the working folder, so that it still holds when that folder is moved or copied."""
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


class InputLocations(Config):
    # The working folder, from which every relative path starts, and the output's own path.
    folder: str = ""
    output: str = ""
    # The step's input files and behavior files, the latest last. No input means the usual place in the tree.
    inputs: list[str] = Field(default_factory=list)
    behaviors_paths: list[str] = Field(default_factory=list)
    models_file: str | None = None
    # Entries that are in no file, and how --models names those that it can.
    added_models: JsonObject = Field(default_factory=dict)
    references: dict[str, str] = Field(default_factory=dict)
    # The target, the judge or the experiment.
    name: str | None = None
    method_config: str | None = None
    method_overrides: JsonObject = Field(default_factory=dict)
    # Flags of the run_pipeline command, for telling the user how to run it again.
    pipeline: dict[str, str] = Field(default_factory=dict)

    def of(self, output: Path, **more: object) -> Self:
        """This origin, for an output that is being made now."""
        return self.model_copy(update={"folder": os.getcwd(), "output": portable(output), **more})

    def after(self, earlier: "InputLocations") -> Self:
        """With the files that earlier runs into the same output read."""

        def joined(old: list[str], new: list[str]) -> list[str]:
            start = earlier.working_folder(Path(self.folder, self.output))
            return [
                *(path for path in (portable(start / path) for path in old) if path not in new),
                *new,
            ]

        inputs = joined(earlier.inputs, self.inputs)
        behaviors = joined(earlier.behaviors_paths, self.behaviors_paths)
        return self.model_copy(
            update={"inputs": inputs if self.inputs else [], "behaviors_paths": behaviors}
        )

    def working_folder(self, output_now: Path) -> Path:
        """The recorded folder, unless the output has been moved or copied together with its configs."""
        within, place = Path(self.output).parts, Path(os.path.abspath(output_now)).parts
        if within and not os.path.isabs(self.output) and place[-len(within) :] == within:
            moved = Path(*place[: -len(within)])
            named = filter(
                None, [self.models_file, self.method_config, *self.behaviors_paths, *self.inputs]
            )
            if any((moved / path).exists() for path in named if not os.path.isabs(path)):
                return moved
        return Path(self.folder)

    def inputs_of(self, output_now: Path) -> list[Path]:
        """The files that the output was made from, the latest last."""
        folder = self.working_folder(output_now)
        return [folder / name for name in self.inputs] or list(filter(None, [usual_input(output_now)]))
