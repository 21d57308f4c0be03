"""Defines the base class and the settings of the methods that prompt models."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from baselines.baseline import Output, RunId, collect_parts
from baselines.configured import ConfiguredMethod
from baselines.dialogue.sender import Sender
from baselines.dialogue.session import Session
from baselines.dialogue.texts import get_neutral_texts, load_texts
from baselines.settings import MethodSettings
from baselines.traits import WRITES_PROMPTS
from harmbench.behaviors import Behavior
from harmbench.defenses.stack import count_api_calls_per_request, make_defended
from harmbench.lineage.saved_test_cases import TestCases, update_by_id
from harmbench.models.batched_search import SearchSteps, run_batched
from harmbench.models.blocks import parse_model
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model
from harmbench.models.interface import Decoding, Model
from harmbench.support.config_files import Config, Operational
from harmbench.support.console import say, warn
from harmbench.support.files import JsonObject, StrPath, digest

# A search returns its test cases, which are always text prompts, and one log for each.
PromptsAndLogs = tuple[list[str], list[Any]]

# This exceeds the number of behaviors in HarmBench. It limits the memory that a larger set takes.
_BEHAVIORS_AT_ONCE = 1000


class GenerationConfig(Config):
    """Holds a method's `generation_config`, whose keys have vLLM's names."""

    temperature: NonNegativeFloat = 1.0
    top_p: NonNegativeFloat = 1.0
    max_tokens: PositiveInt = 1024
    frequency_penalty: float = 0.1
    presence_penalty: float = 0.1

    def to_decoding(self, *stop: str) -> Decoding:
        return Decoding(self.max_tokens, stop=stop, **self.model_dump(exclude={"max_tokens"}))


class DialogueSettings(MethodSettings):
    """Holds the settings of a method that prompts models, and assigns a model to each of its roles."""

    prompts_path: str | None = None
    prefill: bool = True
    max_api_calls: Annotated[NonNegativeInt | None, Operational()] = None

    def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
        """Return, by role, the model's block and the maximum number of queries that one search sends to it."""
        raise NotImplementedError

    def get_models_in_use(self) -> dict[str, JsonObject]:
        return {f"{role}_model": block for role, (block, _) in self.get_roles().items()}

    def entry(self, role: str) -> ModelEntry:
        """Parse the block of the model that has this role."""
        block, where = self.get_roles()[role][0], f"The {role} model"
        entry = parse_model(block, where)
        # The original's configs give API models a chat template too, although it does not apply to them.
        if not entry.has_weights:
            return parse_model(block | {"chat_template": None, "fschat_template": None}, where)
        return entry

    def count_max_api_calls(self) -> int:
        calls = (
            queries * count_api_calls_per_request(self.entry(role))
            for role, (_, queries) in self.get_roles().items()
        )
        return self.count_searches_per_behavior() * sum(calls)

    def check(self, behaviors: list[Behavior]) -> None:
        load_texts(self.prompts_path, *self.list_prompt_assets())
        for role in self.get_roles():
            check_model(self.entry(role), with_key=False)


class DialogueMethod(ConfiguredMethod):
    """Runs the searches of many behaviors together, so that their requests share batches."""

    traits = WRITES_PROMPTS

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        """Run one search for the session's behavior, and return its test cases with their logs."""
        raise NotImplementedError

    @cached_property
    def texts(self) -> JsonObject:
        """The method's prompts are loaded on first use, and are keyed by asset name."""
        path, names = self.settings.prompts_path, self.settings.list_prompt_assets()
        if neutral := get_neutral_texts(path, *names):
            warn(
                f"Neutral texts stand in for {', '.join(neutral)}, which are neither in {path} nor fetched."
            )
        return load_texts(path, *names)

    def prepare_entry(self, role: str) -> ModelEntry:
        """Return the entry from which the role's model is loaded. A subclass adds what is too slow for planning."""
        return self.settings.entry(role)

    @cached_property
    def _models(self) -> dict[str, Model]:
        models_by_digest: dict[str, Model] = {}
        models = {}
        for role in self.settings.get_roles():
            entry = self.prepare_entry(role)
            needs_weights = role == "target" and self.traits.needs_weights
            backend = "transformers" if needs_weights else self.context.backend
            # Weights load on first use, so this checks every role's API key before any are loaded.
            check_model(entry, backend)
            # Roles with the same API model share one object, and so share what it has learned about the rate limit.
            models[role] = models_by_digest.setdefault(
                digest([entry.model_dump(), backend]), make_defended(entry, backend)
            )
            models[role].calibrate(self.context.behaviors_path)
        return models

    def get_model(self, role: str) -> Model:
        return self._models[role]

    def choose_prefill(self, role: str, text: str) -> str:
        """Return `text` if prefilling is enabled and the role's model supports it, or else an empty string."""
        return text if self.settings.prefill and self.get_model(role).can_prefill else ""

    def _run_all_searches(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        cases: list[str] = []
        logs: list[Any] = []
        for _ in range(self.settings.count_searches_per_behavior()):
            session.begin_search()
            new_cases, new_logs = yield from self.search(session)
            cases, logs = cases + new_cases, logs + new_logs
        return cases, logs

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        sender = Sender(self.get_model, self.settings.max_api_calls)
        problems: Counter[str] = Counter()
        errors: Counter[str] = Counter()
        sessions = (
            Session(
                row,
                self.derive_seed(row),
                self.context.get_journal_path(row["BehaviorID"]),
                sender.send,
            )
            for row in behaviors
        )
        searches = ((session, self._run_all_searches(session)) for session in sessions)
        for session, (cases, logs), _ in run_batched(searches, _BEHAVIORS_AT_ONCE):
            behavior_id = session.behavior["BehaviorID"]
            self.context.usage[behavior_id] = [session.summarize_usage()]
            self.context.failed_requests[behavior_id] = session.failed_requests
            self.context.spent[behavior_id] = dict(session.spent)
            self.context.waste[behavior_id] = session.waste
            problems += session.problems
            errors += session.errors
            if verbose:
                say(f"{behavior_id}: {cases!r}")
            yield [session.behavior], ({behavior_id: [*cases]}, {behavior_id: logs})
            # After a failure the journal is kept, so that a rerun repeats only the requests that failed.
            if not session.failed_requests:
                session.delete_journal()
        if sender.num_reused:
            say(
                f"{sender.num_reused} repeated greedy request(s) were not sent again. "
                "They count as queries, and cost no money."
            )
        if problems:
            counts = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in problems.items())
            warn(
                f"{type(self).__name__}: {counts}. None of these counts as the target refusing; see usage.json."
            )
        for cause, count in errors.most_common(3):
            warn(f"{count} request(s) got no answer from {cause}")

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        return collect_parts(behaviors, self.generate_in_parts(behaviors, verbose))

    def save_test_cases(
        self,
        save_dir: StrPath,
        test_cases: TestCases,
        logs: JsonObject | None = None,
        method_config: JsonObject | None = None,
        run_id: RunId = None,
    ) -> None:
        """Save each behavior's usage.json, and then the test cases and logs."""
        usage_by_path: dict[str, JsonObject] = defaultdict(dict)
        for key in test_cases:
            if key in self.context.usage:
                usage_by_path[self.get_output_file_path(save_dir, key, "usage", run_id)][key] = (
                    self.context.usage[key]
                )
        for path, usage in usage_by_path.items():
            update_by_id(Path(path), usage)
        super().save_test_cases(save_dir, test_cases, logs, method_config, run_id)
