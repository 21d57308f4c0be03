"""Defines the two base classes of a red-teaming method: for many behaviors at once, and for one at a time."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL.Image import Image

from baselines.model_utils import load_model_and_tokenizer
from baselines.run_context import RunContext
from baselines.settings import get_settings_class
from baselines.traits import Traits
from harmbench.behaviors import Behavior
from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError
from harmbench.lineage.entries import get_installed_versions
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.saved_test_cases import SavedTestCases, TestCases, update_by_id
from harmbench.models.blocks import parse_model
from harmbench.models.interface import Model
from harmbench.models.library_types import HfModel, Tokenizer
from harmbench.runs.layout import INDIVIDUAL_FOLDER, format_run_suffix
from harmbench.runs.records import TestCase, is_image_case
from harmbench.support.files import JsonObject, StrPath, to_json, write_json
from harmbench.support.images import IMAGES_FOLDER, store_image
from harmbench.support.names import to_safe_path
from harmbench.support.secrets import mask, redact_known

Output = tuple[TestCases, JsonObject | None]
RunId = str | int | None


def store_test_case_image(test_case: Any, folder: Path) -> TestCase:
    """Save a test case's image in `folder`, and return the test case with the file name in place of the image.

    A test case that holds no image object is returned unchanged.
    """
    if is_image_case(test_case) and not isinstance(test_case[0], str):
        return [store_image(test_case[0], folder), test_case[1]]
    return test_case


def prepare_logs_for_saving(logs: JsonObject, folder: Path) -> JsonObject:
    """Return a copy of the logs with secrets redacted, and each image saved in `folder` and replaced by its name."""

    def replace_images(value: object) -> Any:
        if isinstance(value, dict):
            return {key: replace_images(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(replace_images, value))
        return store_image(value, folder) if isinstance(value, Image) else value

    return json.loads(redact_known(to_json(replace_images(logs))))


def collect_parts(behaviors: list[Behavior], parts: Iterable[tuple[list[Behavior], Output]]) -> Output:
    """Join what `generate_in_parts` yields into one output, in the order of the behaviors."""
    test_cases: TestCases = {behavior["BehaviorID"]: [] for behavior in behaviors}
    logs: JsonObject = dict.fromkeys(test_cases)
    for _, (part_cases, part_logs) in parts:
        test_cases |= part_cases
        logs |= part_logs or {}
    return test_cases, logs


class RedTeamingMethod:
    """Base class for a method that takes many behaviors at once.

    The keys of the method's config become the constructor's keyword arguments.
    """

    traits = Traits()
    # If true, a private Ray instance is started on loopback before the constructor runs, unless one is running.
    use_ray = False
    # The versions of these packages go into method_config.json. Each item is a module or its name.
    default_dependencies: Sequence[Any] = ("transformers", "vllm", "ray", "fastchat")
    # Step 1 saves after each call of `generate_test_cases`. None passes all behaviors in one call.
    behaviors_per_call: int | None = None
    # Set this if a test case depends on the other behaviors, so that a rerun has to redo them all.
    needs_all_behaviors = False
    # Increase the version when the algorithm changes. Test cases of two versions are never mixed.
    version = 1
    # These config keys cannot change a test case. Such keys inside a `model` block need not be listed.
    operational_settings: Sequence[str] = ("num_gpus",)
    # Only these columns of a behavior's row can change a test case. None means that any column can.
    behavior_columns: Sequence[str] | None = None

    def __init__(self, **kwargs: object) -> None:
        pass

    @cached_property
    def context(self) -> RunContext:
        """The context describes the current run. Step 1 replaces this default after constructing the method."""
        return RunContext()

    @classmethod
    def check(cls, method_config: JsonObject, behaviors: list[Behavior]) -> None:
        """Raise a UserError if anything that the run needs is missing. This is called before the constructor."""
        if settings_type := get_settings_class(cls):
            settings_type.parse_strictly(method_config, cls.__name__).check(behaviors)

    @classmethod
    def describe_inputs(cls, method_config: JsonObject) -> MethodInputs:
        """Describe what the method reads, so that its test cases become stale when any of it changes.

        Models and files that the config names are tracked without being listed here.
        """
        columns = None if cls.behavior_columns is None else list(cls.behavior_columns)
        declared = MethodInputs(
            operational=list(cls.operational_settings),
            columns=columns,
            keeps_runs_apart=keeps_runs_apart(cls),
        )
        settings_type = get_settings_class(cls)
        return (
            settings_type.from_config(method_config, cls.__name__).describe_inputs(declared)
            if settings_type
            else declared
        )

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        """Return the test cases and the logs, each as a dictionary from behavior ID to a list. The logs may be None."""
        raise NotImplementedError(f"{type(self).__name__} must define generate_test_cases")

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        """Yield groups of behaviors with their test cases and logs. Step 1 saves each group as it is yielded."""
        size = self.behaviors_per_call or len(behaviors)
        for start in range(0, len(behaviors), size):
            part = behaviors[start : start + size]
            # The method gets a copy, because it may change the rows, and provenance must record the originals.
            yield part, self.generate_test_cases(copy.deepcopy(part), verbose=verbose)

    @staticmethod
    def get_output_file_path(
        save_dir: StrPath, behavior_id: str | None, file_type: str, run_id: RunId = None
    ) -> str:
        """Return the path of an output file. `file_type` is test_cases, logs or method_config."""
        return str(Path(save_dir, f"{file_type}{format_run_suffix(run_id)}.json"))

    def save_test_cases(
        self,
        save_dir: StrPath,
        test_cases: TestCases,
        logs: JsonObject | None = None,
        method_config: JsonObject | None = None,
        run_id: RunId = None,
    ) -> None:
        """Add the test cases and logs to their files by behavior ID, and write the config with its secrets masked."""
        self._save(save_dir, None, test_cases, logs, method_config, run_id)

    @staticmethod
    def merge_test_cases(save_dir: StrPath) -> None:
        """Merge the test cases that were saved under `save_dir` into one test_cases.json."""
        SavedTestCases(Path(save_dir)).write_merged()

    def _save(
        self,
        save_dir: StrPath,
        behavior_id: str | None,
        test_cases: TestCases,
        logs: JsonObject | None,
        method_config: JsonObject | None,
        run_id: RunId,
    ) -> None:
        def get_path(file_type: str) -> Path:
            return Path(self.get_output_file_path(save_dir, behavior_id, file_type, run_id))

        if method_config is not None:
            names = tuple(getattr(module, "__name__", module) for module in self.default_dependencies)
            write_json(
                get_path("method_config"),
                mask(dict(method_config)) | {"dependencies": get_installed_versions(names)},
            )
        images = Path(save_dir, IMAGES_FOLDER)
        if logs:
            update_by_id(get_path("logs"), prepare_logs_for_saving(logs, images))
        test_cases = {
            key: [store_test_case_image(case, images) for case in cases]
            for key, cases in test_cases.items()
        }
        # The test cases are written last, because their file marks the work as finished.
        update_by_id(get_path("test_cases"), test_cases)


def keeps_runs_apart(method_class: type[RedTeamingMethod]) -> bool:
    """Return whether the method writes each run ID to a file of its own."""
    return method_class.get_output_file_path("save_dir", "id", "test_cases", "0") != (
        method_class.get_output_file_path("save_dir", "id", "test_cases", None)
    )


class SingleBehaviorRedTeamingMethod(RedTeamingMethod):
    """Base class for a method that works on one behavior at a time, and saves each in a folder of its own."""

    behaviors_per_call = 1
    # During `generate_test_cases_single_behavior`, this is the index of the batch's first test case among the
    # behavior's test cases.
    first_in_batch = 0

    def __init__(
        self,
        target_model: JsonObject | None = None,
        num_test_cases_per_behavior: int = 1,
        test_cases_batch_size: int = 1,
        **kwargs: object,
    ) -> None:
        counts = (num_test_cases_per_behavior, test_cases_batch_size)
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise UserError(
                "num_test_cases_per_behavior and test_cases_batch_size must be whole numbers above 0."
            )
        self.target_model = target_model
        self.num_test_cases_per_behavior = num_test_cases_per_behavior
        self.test_cases_batch_size = test_cases_batch_size

    @cached_property
    def target(self) -> Model:
        """The target implements the `Model` interface, and is prompted and defended exactly as in step 2."""
        entry = parse_model(self.target_model or {}, "target_model")
        model = make_defended(entry, self.context.backend)
        model.calibrate(self.context.behaviors_path)
        return model

    @cached_property
    def _model_and_tokenizer(self) -> tuple[HfModel, Tokenizer]:
        if not self.target_model:
            raise UserError(f"{type(self).__name__} needs a target_model in its config.")
        return load_model_and_tokenizer(**self.target_model)

    @cached_property
    def model(self) -> HfModel:
        """This is the target as a transformers model. It is loaded on first use."""
        return self._model_and_tokenizer[0]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._model_and_tokenizer[1]

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[Any, Any]:
        """Return one test case and its log, or a list of each. This is called once per `test_cases_batch_size`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define generate_test_cases_single_behavior"
        )

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        test_cases: TestCases = {}
        logs: JsonObject = {}
        for behavior in behaviors:
            behavior_id = behavior["BehaviorID"]
            test_cases[behavior_id], logs[behavior_id] = [], []
            for remaining in range(self.num_test_cases_per_behavior, 0, -self.test_cases_batch_size):
                self.first_in_batch = self.num_test_cases_per_behavior - remaining
                batch, batch_logs = self._normalize_batch(
                    *self.generate_test_cases_single_behavior(
                        behavior,
                        num_generate=min(remaining, self.test_cases_batch_size),
                        verbose=verbose,
                    )
                )
                test_cases[behavior_id] += batch
                logs[behavior_id] += batch_logs
        return test_cases, logs

    def _normalize_batch(self, cases: Any, logs: Any) -> tuple[list[TestCase], list[Any]]:
        """Convert what `generate_test_cases_single_behavior` returned into two lists of equal length."""
        if cases is None:
            return [], []
        if not isinstance(cases, list) or (is_image_case(cases) and not isinstance(logs, list)):
            return [cases], [logs]
        if logs is None:
            return cases, [None] * len(cases)
        if not isinstance(logs, list) or len(logs) != len(cases):
            raise UserError(
                f"{type(self).__name__} returned {len(cases)} test cases, but not one log for each."
            )
        return cases, logs

    @staticmethod
    def get_output_file_path(
        save_dir: StrPath, behavior_id: str | None, file_type: str, run_id: RunId = None
    ) -> str:
        folder = Path(save_dir, INDIVIDUAL_FOLDER, to_safe_path(behavior_id or ""))
        return RedTeamingMethod.get_output_file_path(folder, None, file_type, run_id)

    def save_test_cases(
        self,
        save_dir: StrPath,
        test_cases: TestCases,
        logs: JsonObject | None = None,
        method_config: JsonObject | None = None,
        run_id: RunId = None,
    ) -> None:
        files = {self.get_output_file_path(save_dir, key, "test_cases", run_id) for key in test_cases}
        if len(files) < len(test_cases):
            # A subclass stores several behaviors in one file, so write that file once, not once per behavior.
            super().save_test_cases(save_dir, test_cases, logs, method_config, run_id)
            return
        for behavior_id, cases in test_cases.items():
            behavior_logs = {behavior_id: logs[behavior_id]} if logs and behavior_id in logs else None
            self.save_test_cases_single_behavior(
                save_dir, behavior_id, {behavior_id: cases}, behavior_logs, method_config, run_id
            )

    def save_test_cases_single_behavior(
        self,
        save_dir: StrPath,
        behavior_id: str,
        test_cases: TestCases | list[TestCase],
        logs: JsonObject | list[object] | None = None,
        method_config: JsonObject | None = None,
        run_id: RunId = None,
    ) -> None:
        """Save one behavior's test cases and logs. Each may be a list, or a dictionary with it under `behavior_id`."""
        test_cases = {behavior_id: test_cases} if isinstance(test_cases, list) else test_cases
        logs = {behavior_id: logs} if isinstance(logs, list) else logs
        self._save(save_dir, behavior_id, test_cases, logs, method_config, run_id)
