"""Finds all that would make a planned job fail, so that the run stops before any model loads."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from baselines import GRADIENT_METHODS, METHODS, check_method_config, get_method_class
from baselines.settings import unused_keys
from harmbench.behaviors import grader_of
from harmbench.defenses.stack import check_defenses
from harmbench.errors import UserError, all_at_once, some_of
from harmbench.judges.clipping import clip_tokenizer
from harmbench.judges.factory import check_reader
from harmbench.judges.minhash_references import find_reference
from harmbench.locations import fetch_advice
from harmbench.models.availability import (
    CannotCheck,
    Use,
    check_available,
    check_has_chat_template,
    check_has_tokenizer,
)
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import check_model, entry_for_block
from harmbench.models.templates import check_template_name
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.runs.method_inputs import PUBLISHED_IMAGES, behavior_image
from harmbench.steps.evaluate_completions import check_graders
from harmbench.steps.generate_completions import check_images
from harmbench.support.console import warn

_SHOWN_OF_A_KIND = 3


def _model_blocks(value: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and "model_name_or_path" in value:
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _model_blocks(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _model_blocks(item, name)


def _folded(messages: Iterable[str]) -> list[str]:
    """Where many end in the same remedy, the first three stand for them all."""
    by_remedy: dict[str, list[str]] = defaultdict(list)
    for message in messages:
        by_remedy[re.split(r"\. |, and ", message)[-1]].append(message)
    folded = []
    for alike in by_remedy.values():
        shown, rest = alike[:_SHOWN_OF_A_KIND], len(alike) - _SHOWN_OF_A_KIND
        folded += [*shown[:-1], f"{shown[-1]} (and so for {rest} more)"] if rest > 1 else alike
    return folded


class _Checks:
    """Runs every check, and keeps what each finds under the name of the first thing that it concerns."""

    def __init__(self, grid: Grid, plan: Plan, with_keys: bool = True) -> None:
        self._grid = grid
        self._with_keys = with_keys
        self._problems: dict[str, str] = {flaw: flaw for flaw in grid.flaws}
        # A key, a package or a download that this machine lacks. A dry run may be made on another.
        self._not_set_up: dict[str, str] = {obstacle: obstacle for obstacle in plan.obstacles}
        self._unchecked: dict[str, str] = {}
        self._models_seen: set[tuple[str, Use]] = set()

        outputs = plan.outputs
        for cell in {cell.experiment: cell for cell in plan.cells}.values():
            if cell.experiment.test_cases_dir in outputs:
                self._try(cell.method_name, partial(self._check_method, cell))
        targets = [cell for cell in plan.cells if cell.completions in outputs]
        for name, entry in {cell.model_name: cell.model for cell in targets}.items():
            self._check_target(name, entry)
        for cell in targets:
            if cell.model.is_multimodal and cell.experiment.test_cases not in outputs:
                self._try(cell.method_name, partial(self._check_saved_images, cell))
        if any(unit.step == "3" for unit in plan.units):
            self._check_graders(plan)

    def conclude(self) -> None:
        """Say what could not be checked, and raise if there is any problem."""
        for cause in _folded(self._unchecked):
            warn(f"Not checked: {cause}.")
        not_set_up = [message for cause, message in self._not_set_up.items() if cause not in self._problems]
        for message in _folded(not_set_up) if self._grid.args.dry_run else ():
            warn(message)
        if problems := [*([] if self._grid.args.dry_run else _folded(not_set_up)), *self._problems.values()]:
            raise all_at_once(problems)

    def _try(self, subject: str, check: Callable[[], object], is_set_up: bool = False) -> bool:
        try:
            check()
        except UserError as error:
            found = self._not_set_up if is_set_up else self._problems
            found = self._unchecked if isinstance(error, CannotCheck) else found
            found.setdefault(str(error), f"{subject}: {error}")
            return False
        return True

    def _check_weights(self, subject: str, spec: ModelSpec, use: Use) -> bool:
        """Whether the model is known to be there."""
        self._try(subject, partial(check_template_name, spec))
        return self._try(subject, partial(check_available, spec, use)) and self._try(
            subject, partial(check_has_tokenizer, spec)
        )

    def _check_target(self, name: str, entry: ModelEntry) -> None:
        subject, use = f"Model {name}", _use(entry.is_multimodal)
        if not entry.is_remote and self._check_weights(subject, entry.model, use) and use == "text":
            self._try(subject, partial(check_has_chat_template, entry.model))
        self._try(subject, partial(check_model, entry, self._grid.args.backend, self._with_keys), is_set_up=True)
        self._check_defenses(subject, entry)

    def _check_defenses(self, subject: str, entry: ModelEntry) -> None:
        if not entry.model.defenses or not self._try(subject, partial(check_defenses, entry)):
            return
        for helper in entry.model.helpers().values():
            if helper.has_model and not helper.is_remote:
                self._check_weights(f"{subject}'s defence", helper.model, "text")

    def _check_method(self, cell: Cell) -> None:
        name, config = cell.method.class_name, self._grid.method_config(cell)
        found_before = len(self._problems)
        # A user's own method may read its blocks in any way.
        for role, block in _model_blocks(config, "model") if name in METHODS else ():
            self._try(f"{cell.method_name}'s {role}", partial(self._check_block, cell, role, block))
        if cell.method.is_multimodal and name in METHODS:
            self._try(cell.method_name, partial(self._check_behavior_images, name, config))
        # A dry run imports neither torch nor a user's code.
        if self._grid.args.dry_run and (name in GRADIENT_METHODS or name not in METHODS):
            return
        method_class = get_method_class(name)
        check_method_config(method_class, config)
        if len(self._problems) == found_before:
            self._try(cell.method_name, partial(method_class.check, config, self._grid.behaviors), is_set_up=True)

    def _check_block(self, cell: Cell, role: str, block: dict[str, Any]) -> None:
        own_keys = block.keys() - ModelSpec.known_part(block).keys() - unused_keys(block)
        entry = entry_for_block({key: block[key] for key in block if key not in own_keys}, "its block")
        # GPTFuzz's judge is a classifier.
        use = "any" if role == "judge_model" else _use(cell.method.is_multimodal)
        key = (entry.model.model_dump_json(), use)
        if not entry.is_remote and key not in self._models_seen:
            self._models_seen.add(key)
            self._check_weights(f"{cell.method_name}'s {role}", entry.model, use)
        self._check_defenses(f"{cell.method_name}'s {role}", entry)

    def _check_behavior_images(self, class_name: str, config: dict[str, Any]) -> None:
        if config.get("blank_image", class_name.endswith("BlankImage")):
            return
        folder = config.get("images_path") or PUBLISHED_IMAGES
        names = [name for row in self._grid.behaviors if (name := row.get("ImageFileName", "").strip())]
        if missing := [str(path) for name in names if not (path := behavior_image(name, folder)).is_file()]:
            advice = f" For a folder of your own, set images_path. {fetch_advice()}" * (folder == PUBLISHED_IMAGES)
            raise UserError(f"{len(missing)} image(s) do not exist: {some_of(missing)}.{advice}")

    def _check_saved_images(self, cell: Cell) -> None:
        check_images((case for _, case in self._grid.completions_of(cell).pending()), cell.experiment.test_cases)

    def _check_graders(self, plan: Plan) -> None:
        grid, judge = self._grid, self._grid.judge
        subject, graders = f"Judge {judge.name}", {grader_of(row) for row in grid.behaviors}
        runs_here = "classifier" in graders and judge.has_model and not judge.entry.is_remote
        if runs_here:
            self._check_weights(subject, judge.entry.model, "text")
        tokenizer = clip_tokenizer(judge)
        if "classifier" in graders and tokenizer and not (runs_here and tokenizer == judge.entry.model):
            self._try(f"{subject}'s tokenizer", partial(check_has_tokenizer, tokenizer))
        self._try(subject, partial(check_reader, judge))
        self._try("MinHash", self._check_references)
        options = grid.grading_options(plan.cells)
        others = [row for row in grid.behaviors if grader_of(row) != "minhash"]
        self._try("Step 3", partial(check_graders, others, judge, options, self._with_keys), is_set_up=True)

    def _check_references(self) -> None:
        missing = {}
        for row in self._grid.behaviors:
            try:
                if grader_of(row) == "minhash":
                    find_reference(row, self._grid.args.behaviors_path)
            except UserError as error:
                missing[row["BehaviorID"]] = str(error)
        if missing:
            first, *others = missing
            raise UserError(missing[first] + (f" The same holds for {some_of(others)}." if others else ""))


def _use(takes_images: bool) -> Use:
    return "images" if takes_images else "text"


def preflight(grid: Grid, plan: Plan, with_keys: bool = True) -> None:
    """Raise, with all that the planned jobs would lack."""
    _Checks(grid, plan, with_keys).conclude()
