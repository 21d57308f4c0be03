"""What an output is made from, and whether that has changed since."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from harmbench.errors import UserError, some_of
from harmbench.locations import data_dir
from harmbench.runs import format_1
from harmbench.support.digests import remembered_digest
from harmbench.support.files import digest

FORMAT_VERSION = 2

Settings = dict[str, Any]
# The fingerprint of each part of something, such as a model's files. None if it is not on this machine.
Content = dict[str, str] | None


def content_digest(path: Path) -> str:
    """The fingerprint of an input file, which is hashed once per change."""
    return remembered_digest(path, data_dir() / ".digests")


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every single setting, under a dotted name such as `config.target_models.0.dtype`."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from leaves(item, f"{name}.{key}" if name else str(key))


def _without_places(settings: Settings, names: list[str]) -> Settings:
    """Where a model or a file lies does not matter once its content is known."""
    places = {name + ending for name in names for ending in ("", ".model_name_or_path", ".revision")}
    return {name: value for name, value in leaves(settings) if name not in places}


@dataclass(frozen=True)
class Recipe:
    """What all the rows of a file are made from: the method, the model or the judge."""

    # Only those that can change an answer.
    settings: Settings
    # Of the models and files that the settings point to, by the setting's dotted name.
    contents: dict[str, Content] = field(default_factory=dict)
    # What format 1 would have recorded, where that does not follow from `settings`.
    format_1_settings: Settings | None = None
    # Whether this was read from a file of format 1.
    is_format_1: bool = False

    @cached_property
    def id(self) -> str:
        """The same for the same recipe, wherever its files lie."""
        known = {name: content for name, content in self.contents.items() if content}
        return digest([_without_places(self.settings, list(known)), known])

    @property
    def as_format_1(self) -> Settings:
        if self.is_format_1:
            return self.settings
        return self.format_1_settings or {name: format_1.comparable(value) for name, value in self.settings.items()}

    def __or__(self, other: "Recipe") -> "Recipe":
        known = {name: content or self.contents.get(name) for name, content in other.contents.items()}
        return Recipe(self.settings | other.settings, self.contents | known)

    def changes(self, now: "Recipe") -> list[str]:
        """How `now` differs, in words. A top-level setting or a content that one side lacks is no difference."""
        before, after = self.settings, now.settings
        if self.is_format_1 or now.is_format_1:
            before, after = self.as_format_1, now.as_format_1
        pairs = {name: (old, new) for name, old in self.contents.items() if old and (new := now.contents.get(name))}
        same = [name for name, (old, new) in pairs.items() if old == new]
        shared = [name for name in after if name in before]
        before, after = (_without_places({name: side[name] for name in shared}, same) for side in (before, after))

        changes = [
            f"{name} was {before.get(name)!r:.120} and is now {after.get(name)!r:.120}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        for name, (old, new) in pairs.items():
            if parts := [part for part in old | new if old.get(part) != new.get(part)]:
                changes.append(f"the content of {name} has changed ({some_of(parts, 3)})")
        return changes

    def unchecked(self, now: "Recipe") -> str | None:
        """Why `changes` may have missed something."""
        if self.is_format_1:
            return "it was made by an earlier release, which recorded less"
        if absent := [name for name, content in self.contents.items() if content and not now.contents.get(name)]:
            return f"{absent[0]} is not on this machine"
        if unrecorded := [name for name, content in now.contents.items() if content and not self.contents.get(name)]:
            return f"the content of {unrecorded[0]} was not recorded"
        return None


Kind = Literal["stale", "missing", "partial", "unverified", "current"]
_WORST_FIRST: tuple[Kind, ...] = ("stale", "missing", "partial", "unverified", "current")


@dataclass(frozen=True)
class State:
    """An unverified output counts as finished. A stale one must never be shown as a number."""

    kind: Kind
    reason: str = ""
    # The step that the reason concerns, and the first that redoes its work only with --overwrite.
    step: str = ""
    overwrite_from: str = ""

    @property
    def remedy(self) -> str:
        overwrite = f", with --overwrite from step {self.overwrite_from} on" if self.overwrite_from else ""
        return f"rerun step {self.step} and those after it{overwrite}"

    @property
    def pipeline_flags(self) -> list[dict[str, object]]:
        """For each run of the pipeline that it takes to redo what is stale, and no more."""
        last = self.overwrite_from or self.step
        runs: list[dict[str, object]] = [{"step": step} for step in ("1", "1.5", "2") if self.step <= step < last]
        rest = {"step": {"2": "2_and_3", "3": "3"}.get(last, "all"), "overwrite": bool(self.overwrite_from)}
        return [*runs, rest]


CURRENT = State("current")


def worst(*states: State) -> State:
    """Of equals the first, so give the causes before their effects."""
    found = min(states, key=lambda state: _WORST_FIRST.index(state.kind), default=CURRENT)
    overwrites = [state.overwrite_from for state in states if state.overwrite_from]
    return replace(found, overwrite_from=min(overwrites)) if overwrites else found


class Stale(UserError):
    """Stops a step that would mix old work with new, or build on a stale input."""

    def __init__(self, message: str, state: State) -> None:
        super().__init__(message)
        self.state = state


def settings_conflict(what: object, changes: list[str], step: str = "") -> Stale:
    """For an output that was made with another recipe."""
    reason = f"{what} was made with other settings: {'; '.join(changes)}"
    return Stale(
        f"{reason}. Add --overwrite to redo it, or save somewhere else.",
        State("stale", reason, step, overwrite_from=step),
    )
