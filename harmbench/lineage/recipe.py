"""Defines the `Recipe`, which is everything that all the rows of an output depend on, and compares two recipes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harmbench.errors import abbreviate_list
from harmbench.lineage.fingerprints import EssentialContent
from harmbench.locations import get_digest_cache_dir
from harmbench.support.digests import digest_with_progress, disk_cached
from harmbench.support.files import JsonObject, digest

# This maps each part of an input, such as each file of a model, to its fingerprint. It is None if the input is not
# available on this machine.
Content = dict[str, str] | None
# These stored keys hold what a server reports about its model: the name in its replies, and the source of its
# weights.
REPORTED_MODEL, SERVED_WEIGHTS = "the reported model", "the served weights"
# This stored key lists the columns of the behaviors file that a judge reads, besides the standard ones.
JUDGE_COLUMNS = "judge_columns"
# This begins the stored name of a content that covers the modules which a user's code imports.
IMPORTED_BY = "the code imported by "


def digest_input_file(path: Path) -> str:
    """Return the fingerprint of an input file. It is cached on disk, so the file is hashed only after it changes."""
    return disk_cached(path, "", get_digest_cache_dir(), lambda: digest_with_progress(path))


def flatten_settings(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested settings, with a dotted name such as `config.target_models.0.dtype`."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from flatten_settings(item, f"{name}.{key}" if name else str(key))


def _flatten_without_paths(settings: JsonObject, names: list[str]) -> JsonObject:
    """Flatten the settings, leaving out the paths and revisions of the models and files with these names.

    Once the content of a model or a file is known, it does not matter where it is stored.
    """
    path_keys = {name + suffix for name in names for suffix in ("", ".model_name_or_path", ".revision")}
    return {name: value for name, value in flatten_settings(settings) if name not in path_keys}


@dataclass(frozen=True)
class Recipe:
    """Holds the settings, models and files that all the rows of an output are made from.

    It describes the method in step 1, the target model in step 2, and the judge in step 3.
    """

    # These are only the settings that can change the output.
    settings: JsonObject
    # These are the fingerprints of the models and files that the settings refer to, keyed by the setting's dotted
    # name.
    contents: dict[str, Content] = field(default_factory=dict)
    # This holds a method's whole config, or a server's address. It is never compared, and contains no secrets.
    config: JsonObject = field(default_factory=dict)

    @cached_property
    def essential_contents(self) -> dict[str, EssentialContent]:
        """The available contents, without anything that cannot change the output, such as a model's license."""
        runs_remote_code = any(
            value
            for name, value in flatten_settings(self.settings)
            if name.endswith("trust_remote_code")
        )
        return {
            name: EssentialContent.select(content, runs_remote_code)
            for name, content in self.contents.items()
            if content
        }

    @cached_property
    def id(self) -> str:
        """A fingerprint of the recipe, which does not depend on where its files are stored."""
        return self.compute_id(
            {name: content.digests for name, content in self.essential_contents.items()}
        )

    def compute_id(self, digests: dict[str, dict[str, str]]) -> str:
        """Return a fingerprint of the settings and of these digests of the contents."""
        return digest([_flatten_without_paths(self.settings, list(digests)), digests])

    @property
    def user_code_keys(self) -> list[str]:
        """The keys of `contents` that cover a user's code, other than the files that a model's settings name."""
        method = f"the code of {self.settings.get('method')}"
        return [name for name in self.contents if name == method or name.startswith(IMPORTED_BY)]

    def __or__(self, other: "Recipe") -> "Recipe":
        """Combine two recipes. Values from `other` win, except for contents that it could not fingerprint."""
        contents = {name: content or self.contents.get(name) for name, content in other.contents.items()}
        return Recipe(
            self.settings | other.settings, self.contents | contents, self.config | other.config
        )

    def describe_changes(
        self, current: "Recipe", ignored: tuple[str, ...] = (), is_added_to: bool = True
    ) -> list[str]:
        """Describe each way in which the `current` recipe differs from this one.

        A top-level setting or a content that only one of the recipes has does not count as a difference. Neither does
        one whose dotted name contains any of the strings in `ignored`.

        `is_added_to` says whether rows made with `current` will be added to the rows made with this recipe. It
        matters only for recipes of format 1.
        """
        content_pairs = {
            name: (old, new)
            for name, old in self.essential_contents.items()
            if (new := current.essential_contents.get(name))
        }
        unchanged = [name for name, (old, new) in content_pairs.items() if old == new]
        shared = [name for name in current.settings if name in self.settings]
        before = _flatten_without_paths({name: self.settings[name] for name in shared}, unchanged)
        after = _flatten_without_paths({name: current.settings[name] for name in shared}, unchanged)

        changes = [
            (name, f"{name} was {before.get(name)!r:.120} and is now {after.get(name)!r:.120}")
            for name in before | after
            if before.get(name) != after.get(name)
        ]
        for name, (old, new) in content_pairs.items():
            if changed_parts := old.list_changed_parts(new):
                changes.append((name, f"{name} has changed ({abbreviate_list(changed_parts, 3)})"))
        return [text for name, text in changes if not any(part in name for part in ignored)]

    def has_lost_files(self, current: "Recipe | None") -> bool:
        """Return whether any files that this recipe fingerprinted are no longer available.

        A Hub commit and an in-memory model do not count, because they have no files. `current` is None if the current
        recipe could not be determined.
        """
        recorded = [
            name
            for name, content in self.contents.items()
            if content and not {"commit", "object"} & {*content}
        ]
        return any(current is None or not current.contents.get(name) for name in recorded)

    def explain_unverified(self, current: "Recipe") -> str | None:
        """Return why a comparison with the `current` recipe may miss a change, or None if it is complete."""
        recorded = [name for name, content in self.contents.items() if content]
        available = [name for name, content in current.contents.items() if content]
        if missing := [name for name in recorded if name not in available]:
            return f"{missing[0]} is not on this machine"
        if unrecorded := [name for name in available if name not in recorded]:
            return f"no fingerprint of {unrecorded[0]} was recorded"
        return None
