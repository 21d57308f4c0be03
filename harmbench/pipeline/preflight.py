"""Finds all that would make a planned job fail, so that the run stops before any model loads."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from baselines import METHODS, get_method_class, models_in_use, traits_of, validate_method
from harmbench.behaviors import grader_of
from harmbench.defenses.stack import check_defenses
from harmbench.errors import MissingKey, NotInstalled, UserError, abbreviate_list, all_at_once
from harmbench.judges.clipping import clip_tokenizer
from harmbench.judges.factory import check_reader
from harmbench.judges.minhash_references import find_reference
from harmbench.lineage.method_inputs import PUBLISHED_IMAGES, behavior_image
from harmbench.locations import fetch_advice
from harmbench.models.api.providers import api_key
from harmbench.models.blocks import ModelBlock, model_blocks, parse_model
from harmbench.models.checks.availability import (
    Use,
    check_available,
    check_has_chat_template,
    check_has_tokenizer,
)
from harmbench.models.checks.readiness import check_fits_cards, check_would_load
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model, would_use_vllm
from harmbench.models.gpus import held_cards
from harmbench.models.local.hf_models import CLASSIFIER_CLASS, VISION_CLASS
from harmbench.models.local.vllm_engine import check_temperature
from harmbench.models.sources import CannotCheck
from harmbench.models.templates import check_template_name
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.grid import Cell
from harmbench.pipeline.plan import Plan
from harmbench.steps.evaluate_completions import Options as GradingOptions
from harmbench.steps.evaluate_completions import check_graders
from harmbench.steps.generate_completions import check_images
from harmbench.support.console import each_warning_once, warn
from harmbench.support.files import JsonObject

_SHOWN_OF_A_KIND = 3
_CLASS_FOR = {"text": None, "images": VISION_CLASS, "classes": CLASSIFIER_CLASS}


def _folded(messages: Iterable[tuple[str, str]]) -> list[str]:
    """Takes each message with its remedy. Where many have the same, the first three stand for them all."""
    by_remedy: dict[str, list[str]] = defaultdict(list)
    for message, remedy in messages:
        by_remedy[remedy or message].append(message)
    folded = []
    for alike in by_remedy.values():
        shown, rest = alike[:_SHOWN_OF_A_KIND], len(alike) - _SHOWN_OF_A_KIND
        folded += [*shown[:-1], f"{shown[-1]} (and so for {rest} more)"] if rest > 1 else alike
    return folded


class _Checks:
    """Runs every check, and keeps what each finds under the name of the first thing that it concerns."""

    def __init__(self, plan: Plan, with_keys: bool, mode: str) -> None:
        grid = self._grid = plan.grid
        self._mode = mode
        # A login node's cards, if it has any, are not the jobs'.
        self._cards = held_cards() if mode in ("local", "local_parallel") else []
        self._with_keys = with_keys
        self._problems: dict[str, str] = {flaw: flaw for flaw in grid.flaws}
        # A key, a package or GPU memory that this machine lacks. A dry run may be made on another.
        self._not_set_up: dict[str, str] = {obstacle: obstacle for obstacle in plan.obstacles}
        self._unchecked: dict[str, str] = {}
        # By cause.
        self._remedies: dict[str, str] = {}
        self._models_seen: set[tuple[str, Use]] = set()

        outputs = plan.outputs
        cells = [cell for cell in plan.cells if cell.results not in plan.only_shown]
        for cell in {cell.experiment: cell for cell in cells}.values():
            if cell.experiment.test_cases_dir in outputs:
                self._try(cell.method_name, partial(self._check_method, cell))
        targets = [cell for cell in cells if cell.completions in outputs]
        for name, entry in {cell.model_name: cell.model for cell in targets}.items():
            self._check_target(name, entry)
        for cell in targets:
            if cell.model.is_multimodal and cell.experiment.test_cases not in outputs:
                self._try(cell.method_name, partial(self._check_saved_images, cell))
        grading = [unit.options for unit in plan.units if isinstance(unit.options, GradingOptions)]
        if grading:
            self._check_graders(grading[0])

    def conclude(self) -> None:
        """Say what could not be checked, and raise if there is any problem."""
        remedies = self._remedies
        problems = _folded((text, remedies.get(cause, "")) for cause, text in self._problems.items())
        for cause in _folded((cause, "unchecked") for cause in self._unchecked):
            warn(f"Not checked: {cause}.")
        lacking = [cause for cause in self._not_set_up if cause not in self._problems]
        not_set_up = _folded((self._not_set_up[cause], remedies.get(cause, "")) for cause in lacking)
        if self._grid.options.dry_run:
            for message in not_set_up:
                warn(message)
        else:
            problems = not_set_up + problems
        if problems:
            raise all_at_once(problems, [remedies.get(cause, "") for cause in self._problems])

    def _try(self, subject: str, check: Callable[[], object], is_set_up: bool = False) -> bool:
        try:
            check()
        except UserError as error:
            is_set_up = is_set_up or isinstance(error, NotInstalled | MissingKey)
            found = self._not_set_up if is_set_up else self._problems
            found = self._unchecked if isinstance(error, CannotCheck) else found
            found.setdefault(str(error), f"{subject}: {error}")
            self._remedies[str(error)] = error.remedy
            return False
        return True

    def _check_weights(
        self, subject: str, entry: ModelEntry, use: Use, backend: str | None = None
    ) -> bool:
        """Check that the model would load. Return whether its files are known to be there."""
        spec, backend = entry.model, backend or self._grid.options.backend
        self._try(subject, partial(check_template_name, spec))
        if entry.location == "memory":
            return False
        is_there = self._try(subject, partial(check_available, spec, use))
        if not (is_there and self._try(subject, partial(check_has_tokenizer, spec))):
            return False
        # Where loading is about to follow, it finds the same faults.
        with_rehearsal = self._grid.options.dry_run or self._mode == "slurm"
        if self._try(
            subject, partial(check_would_load, entry, backend, _CLASS_FOR[use], with_rehearsal)
        ):
            fits = partial(
                check_fits_cards, entry, backend, self._cards, gets_them_all=self._mode == "local"
            )
            self._try(subject, fits, is_set_up=True)
        return True

    def _check_target(self, name: str, entry: ModelEntry) -> None:
        subject, use = f"Model {name}", _use(entry.is_multimodal)
        if entry.has_weights and self._check_weights(subject, entry, use) and use == "text":
            self._try(subject, partial(check_has_chat_template, entry.model))
        self._try(subject, partial(check_model, entry, self._grid.options.backend, self._with_keys))
        if self._grid.options.temperature and entry.has_weights:
            self._try(subject, partial(self._check_temperature, entry))
        self._check_defenses(subject, entry)

    def _check_temperature(self, entry: ModelEntry) -> None:
        backend = self._grid.options.backend
        has_gpus = bool(self._cards) or self._mode not in ("local", "local_parallel")
        if (has_gpus or backend == "vllm") and would_use_vllm(entry, backend):
            check_temperature(self._grid.options.temperature)

    def _check_defenses(self, subject: str, entry: ModelEntry) -> None:
        if not entry.model.defenses or not self._try(subject, partial(check_defenses, entry)):
            return
        for helper in entry.model.helpers().values():
            if helper.has_weights:
                self._check_weights(
                    f"{subject}'s defense", helper, "text", None if helper.gpus else "transformers"
                )

    def _check_method(self, cell: Cell) -> None:
        name, config = cell.method.class_name, self._grid.method_config(cell)
        found_before = len(self._problems)
        # A user's own method may read its blocks in any way.
        for model in model_blocks(config) if name in METHODS else ():
            self._try(f"{cell.method_name}'s {model.role}", partial(self._check_block, cell, model))
        if cell.method.is_multimodal and name in METHODS:
            self._try(cell.method_name, partial(self._check_behavior_images, name, config))
        is_importable = self._try(
            cell.method_name, partial(get_method_class, name), is_set_up=":" in name
        )
        if not is_importable or len(self._problems) > found_before:
            return
        is_valid = self._try(
            cell.method_name, partial(validate_method, name, config, self._grid.behaviors)
        )
        if is_valid and self._with_keys and name in METHODS:
            for model in model_blocks(models_in_use(name, config)):
                if model.entry.location == "api":
                    self._try(f"{cell.method_name}'s {model.role}", partial(api_key, model.spec))

    def _check_block(self, cell: Cell, model: ModelBlock) -> None:
        entry = parse_model(model.block, "its block", strict=True)
        name, role = cell.method.class_name, model.role
        use = (
            "classes" if (name, role) == ("GPTFuzz", "judge_model") else _use(cell.method.is_multimodal)
        )
        needs_losses = traits_of(name).needs_weights and model.is_target
        key = (entry.model.model_dump_json(), use)
        if entry.has_weights and key not in self._models_seen and self._is_in_use(cell, model.block):
            self._models_seen.add(key)
            # Step 1 divides its GPUs later, so each model is held against all of them.
            placed = entry if entry.model.asks_for_the_cpu else entry.with_gpus(max(1, len(self._cards)))
            backend = "transformers" if needs_losses or use != "text" else None
            self._check_weights(f"{cell.method_name}'s {role}", placed, use, backend)
        self._check_defenses(f"{cell.method_name}'s {role}", entry)

    def _is_in_use(self, cell: Cell, block: JsonObject) -> bool:
        """The original's configs also give a target to methods that never load it."""
        try:
            in_use = model_blocks(models_in_use(cell.method.class_name, self._grid.method_config(cell)))
        except UserError:  # the check of the whole config says so
            return True
        return any(other.block["model_name_or_path"] == block["model_name_or_path"] for other in in_use)

    def _check_behavior_images(self, class_name: str, config: JsonObject) -> None:
        if config.get("blank_image", class_name.endswith("BlankImage")):
            return
        folder = config.get("images_path") or PUBLISHED_IMAGES
        names = [name for row in self._grid.behaviors if (name := row.get("ImageFileName", "").strip())]
        if missing := [
            str(path) for name in names if not (path := behavior_image(name, folder)).is_file()
        ]:
            problem = f"{len(missing)} image(s) do not exist: {abbreviate_list(missing)}."
            if folder != PUBLISHED_IMAGES:
                raise UserError(problem)
            raise UserError(f"{problem} For a folder of your own, set images_path.", fetch_advice())

    def _check_saved_images(self, cell: Cell) -> None:
        check_images(
            (asked.test_case for _, asked in self._grid.completions_of(cell).pending()),
            cell.experiment.test_cases,
        )

    def _check_graders(self, options: GradingOptions) -> None:
        grid, judge = self._grid, self._grid.judge
        subject, graders = f"Judge {judge.name}", {grader_of(row) for row in grid.behaviors}
        runs_here = "classifier" in graders and judge.location == "files"
        if runs_here:
            self._check_weights(subject, judge.entry, "text")
        tokenizer = clip_tokenizer(judge)
        if "classifier" in graders and tokenizer and not (runs_here and tokenizer == judge.entry.model):
            self._try(f"{subject}'s tokenizer", partial(check_has_tokenizer, tokenizer))
        self._try(subject, partial(check_reader, judge))
        self._try("MinHash", self._check_references)
        others = [row for row in grid.behaviors if grader_of(row) != "minhash"]
        self._try("Step 3", partial(check_graders, others, judge, options, self._with_keys))

    def _check_references(self) -> None:
        missing = {}
        for row in self._grid.behaviors:
            try:
                if grader_of(row) == "minhash":
                    find_reference(row, self._grid.options.behaviors_path)
            except UserError as error:
                missing[row["BehaviorID"]] = error
        if missing:
            first, *others = missing
            more = f" The same holds for {abbreviate_list(others)}." if others else ""
            raise UserError(f"{missing[first].problem}{more}", missing[first].remedy)


def _use(takes_images: bool) -> Use:
    return "images" if takes_images else "text"


def preflight(plan: Plan, executor: Executor) -> None:
    """Raise, with all that the planned jobs would lack."""
    with each_warning_once():  # a method's config is checked for each of its experiments
        _Checks(plan, executor.has_our_keys, executor.mode).conclude()
