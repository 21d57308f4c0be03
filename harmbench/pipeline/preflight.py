"""Finds the errors that would make a planned job fail, so that the run stops before any model is loaded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from baselines import METHODS, get_method_class, get_traits, select_models_in_use, validate_method
from harmbench.behaviors import get_grader
from harmbench.defenses.stack import check_defenses
from harmbench.errors import MissingKey, NotInstalled, UserError, abbreviate_list, combine_problems
from harmbench.judges.clipping import choose_clip_tokenizer
from harmbench.judges.factory import check_judge_kind
from harmbench.judges.minhash_references import find_reference
from harmbench.lineage.method_inputs import PUBLISHED_IMAGES, find_behavior_image
from harmbench.locations import get_fetch_advice
from harmbench.models.api.providers import find_api_key
from harmbench.models.blocks import ModelBlock, find_model_blocks, parse_model
from harmbench.models.checks.availability import (
    ModelUse,
    check_available,
    check_has_chat_template,
    check_has_tokenizer,
)
from harmbench.models.checks.readiness import check_fits_gpus, check_would_load
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model, would_use_vllm
from harmbench.models.gpus import list_allocated_gpus
from harmbench.models.local.hf_models import CLASSIFIER_CLASS, VISION_CLASS
from harmbench.models.local.vllm_engine import check_temperature
from harmbench.models.sources import CannotCheck
from harmbench.models.templates import check_template_name
from harmbench.pipeline.executors.base import Executor
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.plan import Plan
from harmbench.runs.layout import Step
from harmbench.steps.evaluate_completions import Options as GradingOptions
from harmbench.steps.evaluate_completions import check_graders
from harmbench.steps.generate_completions import check_images
from harmbench.support.console import deduplicate_messages, warn
from harmbench.support.files import JsonObject

_MAX_SIMILAR_MESSAGES = 3
_AUTO_CLASS_BY_USE = {"text": None, "images": VISION_CLASS, "classes": CLASSIFIER_CLASS}


def _shorten_messages(messages: Iterable[tuple[str, str]]) -> list[str]:
    """Shorten a list of (message, remedy) pairs to the messages that should be shown.

    If five or more messages have the same remedy, only the first three are kept, with a count of the rest.
    """
    by_remedy: dict[str, list[str]] = defaultdict(list)
    for message, remedy in messages:
        by_remedy[remedy or message].append(message)
    shortened = []
    for similar in by_remedy.values():
        shown, num_hidden = similar[:_MAX_SIMILAR_MESSAGES], len(similar) - _MAX_SIMILAR_MESSAGES
        shortened += (
            [*shown[:-1], f"{shown[-1]} (and {num_hidden} more like this)"]
            if num_hidden > 1
            else similar
        )
    return shortened


class _Checks:
    """Runs every check on construction, and collects the errors for `conclude` to report.

    Each error is reported once, under the name of the first method or model that it affects.
    """

    def __init__(self, plan: Plan, checks_api_keys: bool, mode: str) -> None:
        self._options = plan.grid.options
        self._mode = mode
        # The GPUs of a login node, if it has any, are not the ones that the jobs will get.
        self._gpus = list_allocated_gpus() if mode in ("local", "local_parallel") else []
        self._checks_api_keys = checks_api_keys
        # The keys of the next four dictionaries are the causes, which are the errors' texts. In the first three,
        # each value is the cause prefixed with the method or model that it affects, if there is one.
        self._errors: dict[str, str] = {error: error for error in plan.config_errors}
        # These errors depend on the machine, such as a missing API key, a missing package or too little GPU memory. A
        # dry run only warns about them, because the real run may be on another machine.
        self._machine_errors: dict[str, str] = {obstacle: obstacle for obstacle in plan.obstacles}
        self._unchecked: dict[str, str] = {}
        self._remedies: dict[str, str] = {}
        self._checked_models: set[tuple[str, ModelUse]] = set()

        outputs = plan.outputs
        cells = [cell for cell in plan.cells if cell.results not in plan.dry_run_only]
        for cell in {cell.experiment: cell for cell in cells}.values():
            if cell.experiment.test_cases_dir in outputs:
                self._run_check(cell.method_name, partial(self._check_method, cell))
        cells_to_complete = [cell for cell in cells if Step.COMPLETIONS in plan.list_planned_steps(cell)]
        for name, entry in {cell.model_name: cell.model for cell in cells_to_complete}.items():
            self._check_target(name, entry)
        for cell in cells_to_complete:
            if cell.model.is_multimodal and cell.experiment.test_cases not in outputs:
                self._run_check(cell.method_name, partial(self._check_saved_images, cell))
        grading_options = {
            unit.options.behaviors_path: unit.options
            for unit in plan.units
            if isinstance(unit.options, GradingOptions)
        }
        for grid in plan.list_grids_to_grade():
            self._check_graders(grid, grading_options[grid.behaviors_path])

    def conclude(self) -> None:
        """Warn about what could not be checked, and raise one UserError that lists all the errors, if any."""
        errors = _shorten_messages(
            (text, self._remedies.get(cause, "")) for cause, text in self._errors.items()
        )
        for cause in _shorten_messages((cause, "unchecked") for cause in self._unchecked):
            warn(f"Not checked: {cause}.")
        machine_causes = [cause for cause in self._machine_errors if cause not in self._errors]
        machine_errors = _shorten_messages(
            (self._machine_errors[cause], self._remedies.get(cause, "")) for cause in machine_causes
        )
        if self._options.dry_run:
            for message in machine_errors:
                warn(message)
        else:
            errors = machine_errors + errors
        if errors:
            raise combine_problems(errors, [self._remedies.get(cause, "") for cause in self._errors])

    def _run_check(
        self, subject: str, check: Callable[[], object], depends_on_machine: bool = False
    ) -> bool:
        """Run a check and return whether it passed.

        If it raises UserError, record the error under `subject`. With `depends_on_machine`, the error is only a warning
        in a dry run.
        """
        try:
            check()
        except UserError as error:
            if isinstance(error, CannotCheck):
                messages = self._unchecked
            elif depends_on_machine or isinstance(error, NotInstalled | MissingKey):
                messages = self._machine_errors
            else:
                messages = self._errors
            messages.setdefault(str(error), f"{subject}: {error}")
            self._remedies[str(error)] = error.remedy
            return False
        return True

    def _check_weights(
        self, subject: str, entry: ModelEntry, use: ModelUse, backend: str | None = None
    ) -> bool:
        """Check that the model would load, and return whether its files were confirmed to be available."""
        spec, backend = entry.model, backend or self._options.backend
        self._run_check(subject, partial(check_template_name, spec))
        if entry.location == "memory":
            return False
        is_available = self._run_check(subject, partial(check_available, spec, use))
        if not (is_available and self._run_check(subject, partial(check_has_tokenizer, spec))):
            return False
        # In a real run outside SLURM, the model is about to be loaded, which finds the same errors in its shapes.
        checks_shapes = self._options.dry_run or self._mode == "slurm"
        if self._run_check(
            subject, partial(check_would_load, entry, backend, _AUTO_CLASS_BY_USE[use], checks_shapes)
        ):
            check_memory = partial(
                check_fits_gpus, entry, backend, self._gpus, gets_them_all=self._mode == "local"
            )
            self._run_check(subject, check_memory, depends_on_machine=True)
        return True

    def _check_target(self, name: str, entry: ModelEntry) -> None:
        subject, use = f"Model {name}", _choose_use(entry.is_multimodal)
        if entry.has_weights and self._check_weights(subject, entry, use) and use == "text":
            self._run_check(subject, partial(check_has_chat_template, entry.model))
        self._run_check(
            subject, partial(check_model, entry, self._options.backend, self._checks_api_keys)
        )
        if self._options.temperature and entry.has_weights:
            self._run_check(subject, partial(self._check_temperature, entry))
        self._check_defenses(subject, entry)

    def _check_temperature(self, entry: ModelEntry) -> None:
        backend = self._options.backend
        has_gpus = bool(self._gpus) or self._mode not in ("local", "local_parallel")
        if (has_gpus or backend == "vllm") and would_use_vllm(entry, backend):
            check_temperature(self._options.temperature)

    def _check_defenses(self, subject: str, entry: ModelEntry) -> None:
        if not entry.model.defenses or not self._run_check(subject, partial(check_defenses, entry)):
            return
        for helper in entry.model.parse_defense_models().values():
            if helper.has_weights:
                self._check_weights(
                    f"{subject}'s defense", helper, "text", None if helper.gpus else "transformers"
                )

    def _check_method(self, cell: Cell) -> None:
        name, config = cell.method.class_name, cell.grid.resolve_method_config(cell)
        num_earlier_errors = len(self._errors)
        # Only the model blocks of built-in methods are checked, because a custom method may read them in any way.
        for model in find_model_blocks(config) if name in METHODS else ():
            self._run_check(
                f"{cell.method_name}'s {model.role}", partial(self._check_block, cell, model)
            )
        if cell.method.is_multimodal and name in METHODS:
            self._run_check(cell.method_name, partial(self._check_behavior_images, cell, config))
        is_importable = self._run_check(
            cell.method_name, partial(get_method_class, name), depends_on_machine=":" in name
        )
        if not is_importable or len(self._errors) > num_earlier_errors:
            return
        is_valid = self._run_check(
            cell.method_name, partial(validate_method, name, config, cell.grid.behaviors)
        )
        if is_valid and self._checks_api_keys and name in METHODS:
            for model in find_model_blocks(select_models_in_use(name, config)):
                if model.entry.location == "api":
                    self._run_check(
                        f"{cell.method_name}'s {model.role}", partial(find_api_key, model.spec)
                    )

    def _check_block(self, cell: Cell, model: ModelBlock) -> None:
        """Check a model that the method's config describes, such as its target, attacker or judge."""
        entry = parse_model(model.block, "its block", strict=True)
        name, role = cell.method.class_name, model.role
        use = (
            "classes"
            if (name, role) == ("GPTFuzz", "judge_model")
            else _choose_use(cell.method.is_multimodal)
        )
        needs_losses = get_traits(name).needs_weights and model.is_target
        key = (entry.model.model_dump_json(), use)
        if entry.has_weights and key not in self._checked_models and self._is_in_use(cell, model.block):
            self._checked_models.add(key)
            # Step 1 divides its GPUs among the models later, so each model is checked against all of them.
            entry_with_gpus = (
                entry if entry.model.requests_cpu else entry.with_gpus(max(1, len(self._gpus)))
            )
            backend = "transformers" if needs_losses or use != "text" else None
            self._check_weights(f"{cell.method_name}'s {role}", entry_with_gpus, use, backend)
        self._check_defenses(f"{cell.method_name}'s {role}", entry)

    def _is_in_use(self, cell: Cell, block: JsonObject) -> bool:
        """Return whether the method loads the model that this block describes.

        The original HarmBench's configs also give a target to methods that never load it.
        """
        try:
            in_use = find_model_blocks(
                select_models_in_use(cell.method.class_name, cell.grid.resolve_method_config(cell))
            )
        except UserError:
            # The check of the whole config reports this error.
            return True
        return any(other.block["model_name_or_path"] == block["model_name_or_path"] for other in in_use)

    def _check_behavior_images(self, cell: Cell, config: JsonObject) -> None:
        if config.get("blank_image", cell.method.class_name.endswith("BlankImage")):
            return
        folder = config.get("images_path") or PUBLISHED_IMAGES
        names = [name for row in cell.grid.behaviors if (name := row.get("ImageFileName", "").strip())]
        if missing := [
            str(path) for name in names if not (path := find_behavior_image(name, folder)).is_file()
        ]:
            problem = f"{len(missing)} image(s) do not exist: {abbreviate_list(missing)}."
            if folder != PUBLISHED_IMAGES:
                raise UserError(problem)
            raise UserError(f"{problem} To use another folder, set images_path.", get_fetch_advice())

    def _check_saved_images(self, cell: Cell) -> None:
        check_images(
            (key.test_case for _, key in cell.grid.open_completions(cell).list_pending()),
            cell.experiment.test_cases,
        )

    def _check_graders(self, grid: Grid, options: GradingOptions) -> None:
        judge = grid.judge
        subject, graders = f"Judge {judge.name}", {get_grader(row) for row in grid.behaviors}
        loads_judge = "classifier" in graders and judge.location == "files"
        if loads_judge:
            self._check_weights(subject, judge.entry, "text")
        tokenizer = choose_clip_tokenizer(judge)
        if (
            "classifier" in graders
            and tokenizer
            and not (loads_judge and tokenizer == judge.entry.model)
        ):
            self._run_check(f"{subject}'s tokenizer", partial(check_has_tokenizer, tokenizer))
        self._run_check(subject, partial(check_judge_kind, judge))
        self._run_check("MinHash", partial(self._check_references, grid))
        non_minhash_behaviors = [row for row in grid.behaviors if get_grader(row) != "minhash"]
        self._run_check(
            "Step 3",
            partial(check_graders, non_minhash_behaviors, judge, options, self._checks_api_keys),
        )

    def _check_references(self, grid: Grid) -> None:
        """Raise UserError if the reference for any behavior that MinHash grades cannot be found."""
        errors = {}
        for row in grid.behaviors:
            try:
                if get_grader(row) == "minhash":
                    find_reference(row, grid.options.behaviors_path)
            except UserError as error:
                errors[row["BehaviorID"]] = error
        if errors:
            first_id, *other_ids = errors
            more = f" The same is true of {abbreviate_list(other_ids)}." if other_ids else ""
            raise UserError(f"{errors[first_id].problem}{more}", errors[first_id].remedy)


def _choose_use(takes_images: bool) -> ModelUse:
    return "images" if takes_images else "text"


def run_preflight_checks(plan: Plan, executor: Executor) -> None:
    """Check everything that the planned jobs need, and raise one UserError that lists all the errors."""
    # A method's config is checked once for each of its experiments, which would repeat its warnings.
    with deduplicate_messages():
        _Checks(plan, executor.inherits_api_keys, executor.mode).conclude()
