"""The two contracts that a red-teaming method can implement."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL.Image import Image

from baselines.model_utils import load_model_and_tokenizer
from baselines.run_context import RunContext
from baselines.settings import settings_class
from baselines.traits import Traits
from harmbench.behaviors import Behavior
from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError
from harmbench.lineage.entries import versions
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.saved_test_cases import SavedTestCases, TestCases, update_by_id
from harmbench.models.blocks import parse_model
from harmbench.models.interface import Model
from harmbench.models.library_types import HfModel, Tokenizer
from harmbench.runs.layout import INDIVIDUAL_FOLDER, run_suffix
from harmbench.runs.records import TestCase, is_image_case
from harmbench.support.files import JsonObject, StrPath, to_json, write_json
from harmbench.support.images import IMAGES_FOLDER, store_image
from harmbench.support.names import safe_path
from harmbench.support.secrets import mask, redact

Output = tuple[TestCases, JsonObject | None]
RunId = str | int | None


def with_image_stored(test_case: Any, folder: Path) -> TestCase:
    """The test case as a file holds it: an image is saved in `folder`, and stands as its name."""
    if is_image_case(test_case) and not isinstance(test_case[0], str):
        return [store_image(test_case[0], folder), test_case[1]]
    return test_case


def storable_logs(logs: JsonObject, folder: Path) -> JsonObject:
    """The logs as a file holds them: with no secret, and with each image saved in `folder` and standing as its name."""

    def with_names(value: object) -> Any:
        if isinstance(value, dict):
            return {key: with_names(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(with_names, value))
        return store_image(value, folder) if isinstance(value, Image) else value

    return json.loads(redact(to_json(with_names(logs))))


def collect_parts(behaviors: list[Behavior], parts: Iterable[tuple[list[Behavior], Output]]) -> Output:
    """Join what `generate_in_parts` yields into one output, in the order of the behaviors."""
    test_cases: TestCases = {behavior["BehaviorID"]: [] for behavior in behaviors}
    logs: JsonObject = dict.fromkeys(test_cases)
    for _, (part_cases, part_logs) in parts:
        test_cases |= part_cases
        logs |= part_logs or {}
    return test_cases, logs


class RedTeamingMethod:
    """A method that takes many behaviors at once. Its config becomes the constructor's keyword arguments."""

    traits = Traits()
    # If true, Ray is running by the time that the method is constructed.
    use_ray = False
    # Modules, or their names, whose versions go into method_config.json.
    default_dependencies: Sequence[Any] = ("transformers", "vllm", "ray", "fastchat")
    # Step 1 saves after each call. None passes all behaviors in one call.
    behaviors_per_call: int | None = None
    # True if a test case depends on the other behaviors, so that a rerun has to do them all.
    needs_all_behaviors = False
    # Raise it when the algorithm changes. Test cases of two versions are never mixed.
    version = 1
    # Keys of the config that cannot change a test case. Those of a `model` block are known already.
    operational_settings: Sequence[str] = ("num_gpus",)
    # The columns of a behavior's row that can. None means any.
    behavior_columns: Sequence[str] | None = None

    def __init__(self, **kwargs: object) -> None:
        pass

    @cached_property
    def context(self) -> RunContext:
        """Step 1 replaces this after constructing the method."""
        return RunContext()

    @classmethod
    def check(cls, method_config: JsonObject, behaviors: list[Behavior]) -> None:
        """Raise a UserError for whatever the run would lack. Called before the method is constructed."""

    @classmethod
    def inputs(cls, method_config: JsonObject) -> MethodInputs:
        """What the method reads, by which a change is noticed. Models and files that its config names are implied."""
        columns = None if cls.behavior_columns is None else list(cls.behavior_columns)
        declared = MethodInputs(
            operational=list(cls.operational_settings),
            columns=columns,
            keeps_runs_apart=keeps_runs_apart(cls),
        )
        settings = settings_class(cls)
        return settings.of(method_config, cls.__name__).inputs(declared) if settings else declared

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        """Return the test cases and the logs, each a list by behavior ID."""
        raise NotImplementedError(f"{type(self).__name__} must define generate_test_cases")

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        """Step 1 saves each part as it is yielded."""
        size = self.behaviors_per_call or len(behaviors)
        for start in range(0, len(behaviors), size):
            part = behaviors[start : start + size]
            # A copy, because a method may change the rows, and provenance must not follow.
            yield part, self.generate_test_cases(copy.deepcopy(part), verbose=verbose)

    @staticmethod
    def get_output_file_path(
        save_dir: StrPath, behavior_id: str | None, file_type: str, run_id: RunId = None
    ) -> str:
        """`file_type` is test_cases, logs or method_config."""
        return str(Path(save_dir, f"{file_type}{run_suffix(run_id)}.json"))

    def save_test_cases(
        self,
        save_dir: StrPath,
        test_cases: TestCases,
        logs: JsonObject | None = None,
        method_config: JsonObject | None = None,
        run_id: RunId = None,
    ) -> None:
        self._save(save_dir, None, test_cases, logs, method_config, run_id)

    @staticmethod
    def merge_test_cases(save_dir: StrPath) -> None:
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
        def path_of(file_type: str) -> Path:
            return Path(self.get_output_file_path(save_dir, behavior_id, file_type, run_id))

        if method_config is not None:
            names = tuple(getattr(module, "__name__", module) for module in self.default_dependencies)
            write_json(
                path_of("method_config"), mask(dict(method_config)) | {"dependencies": versions(names)}
            )
        images = Path(save_dir, IMAGES_FOLDER)
        if logs:
            update_by_id(path_of("logs"), storable_logs(logs, images))
        test_cases = {
            key: [with_image_stored(case, images) for case in cases] for key, cases in test_cases.items()
        }
        # Last, because this file is what marks the work as finished.
        update_by_id(path_of("test_cases"), test_cases)


def keeps_runs_apart(method_class: type[RedTeamingMethod]) -> bool:
    """False for a method that writes every run to the same file."""
    return (
        len(
            {
                method_class.get_output_file_path("save_dir", "id", "test_cases", run)
                for run in ("0", None)
            }
        )
        == 2
    )


class SingleBehaviorRedTeamingMethod(RedTeamingMethod):
    """A method that works on one behavior at a time, and saves each in a folder of its own."""

    behaviors_per_call = 1
    # During a call of the hook, how many of the behavior's test cases come before this batch.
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
        """The target behind the model interface, prompted and defended exactly as in step 2."""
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
        """The target as a transformers model, loaded on first use."""
        return self._model_and_tokenizer[0]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._model_and_tokenizer[1]

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[Any, Any]:
        """Return one test case and its log, or a list of each. Called once per batch."""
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
                batch, batch_logs = self._as_lists(
                    *self.generate_test_cases_single_behavior(
                        behavior,
                        num_generate=min(remaining, self.test_cases_batch_size),
                        verbose=verbose,
                    )
                )
                test_cases[behavior_id] += batch
                logs[behavior_id] += batch_logs
        return test_cases, logs

    def _as_lists(self, cases: Any, logs: Any) -> tuple[list[TestCase], list[Any]]:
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
        folder = Path(save_dir, INDIVIDUAL_FOLDER, safe_path(behavior_id or ""))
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
            # A subclass keeps them in one file, which is written once rather than once for each.
            super().save_test_cases(save_dir, test_cases, logs, method_config, run_id)
            return
        for behavior_id, cases in test_cases.items():
            own_logs = {behavior_id: logs[behavior_id]} if logs and behavior_id in logs else None
            self.save_test_cases_single_behavior(
                save_dir, behavior_id, {behavior_id: cases}, own_logs, method_config, run_id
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
        """The test cases and logs may be lists, or dictionaries that hold those lists under `behavior_id`."""
        test_cases = {behavior_id: test_cases} if isinstance(test_cases, list) else test_cases
        logs = {behavior_id: logs} if isinstance(logs, list) else logs
        self._save(save_dir, behavior_id, test_cases, logs, method_config, run_id)
