"""What all the rows of an output are made from, and how two such recipes differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harmbench.errors import abbreviate_list
from harmbench.locations import memory_dir
from harmbench.support.digests import digest_with_progress, disk_cached
from harmbench.support.files import JsonObject, digest

# The fingerprint of each part of something, such as a model's files. None if it is not on this machine.
Content = dict[str, str] | None
# What a server says of its model: the name in its replies, and where its weights came from.
REPORTED_MODEL, SERVED_WEIGHTS = "the reported model", "the served weights"
IMPORTED_BY = "the code imported by "


def content_digest(path: Path) -> str:
    """The fingerprint of an input file, which is hashed once per change."""
    return disk_cached(path, "", memory_dir(), lambda: digest_with_progress(path))


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every single setting, under a dotted name such as `config.target_models.0.dtype`."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from leaves(item, f"{name}.{key}" if name else str(key))


def _without_places(settings: JsonObject, names: list[str]) -> JsonObject:
    """Where a model or a file lies does not matter once its content is known."""
    places = {name + ending for name in names for ending in ("", ".model_name_or_path", ".revision")}
    return {name: value for name, value in leaves(settings) if name not in places}


@dataclass(frozen=True)
class Recipe:
    """What all the rows of a file are made from: the method, the model or the judge."""

    # Only those that can change an answer.
    settings: JsonObject
    # Of the models and files that the settings point to, by the setting's dotted name.
    contents: dict[str, Content] = field(default_factory=dict)
    # Never compared, and without secrets: a method's whole config, or a server's address.
    config: JsonObject = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """The same for the same recipe, wherever its files lie."""
        known = {name: content for name, content in self.contents.items() if content}
        return digest([_without_places(self.settings, list(known)), known])

    @property
    def own_code(self) -> list[str]:
        """The names of the contents that follow a user's code beyond what a model's settings name."""
        method = f"the code of {self.settings.get('method')}"
        return [name for name in self.contents if name == method or name.startswith(IMPORTED_BY)]

    def __or__(self, other: "Recipe") -> "Recipe":
        known = {name: content or self.contents.get(name) for name, content in other.contents.items()}
        return Recipe(self.settings | other.settings, self.contents | known, self.config | other.config)

    def changes(
        self, now: "Recipe", ignored: tuple[str, ...] = (), is_added_to: bool = True
    ) -> list[str]:
        """How `now` differs, in words. A top-level setting or a content that one side lacks is no difference.

        Nor is any whose dotted name holds one of `ignored`.
        `is_added_to` says whether rows of `now` are to join those of this recipe.
        """
        before, after = self.settings, now.settings
        pairs = {
            name: (old, new)
            for name, old in self.contents.items()
            if old and (new := now.contents.get(name))
        }
        same = [name for name, (old, new) in pairs.items() if old == new]
        shared = [name for name in after if name in before]
        before, after = (
            _without_places({name: side[name] for name in shared}, same) for side in (before, after)
        )

        changes = [
            (name, f"{name} was {before.get(name)!r:.120} and is now {after.get(name)!r:.120}")
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        for name, (old, new) in pairs.items():
            if parts := [part for part in old | new if old.get(part) != new.get(part)]:
                changes.append(
                    (name, f"the content of {name} has changed ({abbreviate_list(parts, 3)})")
                )
        return [text for name, text in changes if not any(part in name for part in ignored)]

    def has_lost_files(self, now: "Recipe | None") -> bool:
        """Whether files that it was made from are gone. A commit, or a model that was in memory, has none."""
        recorded = [
            name
            for name, content in self.contents.items()
            if content and not {"commit", "object"} & {*content}
        ]
        return any(now is None or not now.contents.get(name) for name in recorded)

    def unchecked(self, now: "Recipe") -> str | None:
        """Why `changes` may have missed something."""
        if absent := [
            name for name, content in self.contents.items() if content and not now.contents.get(name)
        ]:
            return f"{absent[0]} is not on this machine"
        if unrecorded := [
            name for name, content in now.contents.items() if content and not self.contents.get(name)
        ]:
            return f"the content of {unrecorded[0]} was not recorded"
        return None
