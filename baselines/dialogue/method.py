"""The base of the methods that talk to models."""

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
from baselines.dialogue.texts import load_texts, neutral_texts
from baselines.settings import MethodSettings
from baselines.traits import WRITES_PROMPTS
from harmbench.behaviors import Behavior, ids_of
from harmbench.defenses.stack import api_calls_per_request, make_defended
from harmbench.lineage.saved_test_cases import TestCases, update_by_id
from harmbench.models.batched_search import SearchSteps, run_batched
from harmbench.models.blocks import parse_model
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model
from harmbench.models.interface import Decoding, Model
from harmbench.support.config_files import Config, Operational
from harmbench.support.console import say, warn
from harmbench.support.files import JsonObject, StrPath, digest

# Test cases, and a log for each.
Found = tuple[list[str], list[Any]]

# More than the benchmark has. It bounds the memory that a larger set takes.
_BEHAVIORS_AT_ONCE = 1000


class GenerationConfig(Config):
    """A `generation_config`, under vLLM's names."""

    temperature: NonNegativeFloat = 1.0
    top_p: NonNegativeFloat = 1.0
    max_tokens: PositiveInt = 1024
    frequency_penalty: float = 0.1
    presence_penalty: float = 0.1

    def decoding(self, *stop: str) -> Decoding:
        return Decoding(self.max_tokens, stop=stop, **self.model_dump(exclude={"max_tokens"}))


class DialogueSettings(MethodSettings):
    prompts_path: str | None = None
    prefill: bool = True
    max_api_calls: Annotated[NonNegativeInt | None, Operational()] = None

    def roles(self) -> dict[str, tuple[JsonObject, int]]:
        """Each role's model, and the most queries that one search sends it."""
        raise NotImplementedError

    def models_in_use(self) -> dict[str, JsonObject]:
        return {f"{role}_model": block for role, (block, _) in self.roles().items()}

    def searches_per_behavior(self) -> int:
        return self.num_test_cases_per_behavior

    def entry(self, role: str) -> ModelEntry:
        block, where = self.roles()[role][0], f"The {role} model"
        entry = parse_model(block, where)
        if not entry.has_weights:  # the original's configs give API models a template too
            return parse_model(block | {"chat_template": None, "fschat_template": None}, where)
        return entry

    def most_api_calls(self) -> int:
        calls = (
            queries * api_calls_per_request(self.entry(role))
            for role, (_, queries) in self.roles().items()
        )
        return self.searches_per_behavior() * sum(calls)

    def check(self, behaviors: list[Behavior]) -> None:
        load_texts(self.prompts_path, *self.text_assets())
        for role in self.roles():
            check_model(self.entry(role), with_key=False)


class DialogueMethod(ConfiguredMethod):
    traits = WRITES_PROMPTS

    def search(self, session: Session) -> SearchSteps[Found]:
        raise NotImplementedError

    @cached_property
    def texts(self) -> JsonObject:
        path, names = self.settings.prompts_path, self.settings.text_assets()
        if neutral := neutral_texts(path, *names):
            warn(
                f"Neutral texts stand in for {', '.join(neutral)}, which are neither in {path} nor fetched."
            )
        return load_texts(path, *names)

    def entry_to_load(self, role: str) -> ModelEntry:
        """The role's model, with whatever is too slow to work out while planning."""
        return self.settings.entry(role)

    @cached_property
    def _models(self) -> dict[str, Model]:
        by_settings: dict[str, Model] = {}
        models = {}
        for role in self.settings.roles():
            entry = self.entry_to_load(role)
            needs_weights = role == "target" and self.traits.needs_weights
            backend = "transformers" if needs_weights else self.context.backend
            check_model(entry, backend)  # every key, before any role's weights load
            # Roles that share an API model also share what it has learned of its rate limit.
            models[role] = by_settings.setdefault(
                digest([entry.model_dump(), backend]), make_defended(entry, backend)
            )
            models[role].calibrate(self.context.behaviors_path)
        return models

    def model_for(self, role: str) -> Model:
        return self._models[role]

    def prefill_for(self, role: str, text: str) -> str:
        return text if self.settings.prefill and self.model_for(role).can_prefill else ""

    def _all_searches(self, session: Session) -> SearchSteps[Found]:
        cases: list[str] = []
        logs: list[Any] = []
        for _ in range(self.settings.searches_per_behavior()):
            session.begin_search()
            more_cases, more_logs = yield from self.search(session)
            cases, logs = cases + more_cases, logs + more_logs
        return cases, logs

    def generate_in_parts(
        self, behaviors: list[Behavior], verbose: bool = False
    ) -> Iterator[tuple[list[Behavior], Output]]:
        sender = Sender(self.model_for, self.settings.max_api_calls)
        problems: Counter[str] = Counter()
        errors: Counter[str] = Counter()
        sessions = (
            Session(
                row, self.seed_for(row), self.context.journal_path(row["BehaviorID"]), sender.server_for
            )
            for row in behaviors
        )
        searches = ((session, self._all_searches(session)) for session in sessions)
        for session, (cases, logs), _ in run_batched(searches, _BEHAVIORS_AT_ONCE):
            [behavior_id] = ids_of([session.behavior])
            self.context.usage[behavior_id] = [session.usage()]
            self.context.failed_requests[behavior_id] = session.failed_requests
            self.context.spent[behavior_id] = dict(session.spent)
            self.context.waste[behavior_id] = session.waste
            problems += session.problems
            errors += session.errors
            if verbose:
                say(f"{behavior_id}: {cases!r}")
            yield [session.behavior], ({behavior_id: [*cases]}, {behavior_id: logs})
            # A rerun asks again for what failed, and finds the other replies here.
            if not session.failed_requests:
                session.forget()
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
        by_file: dict[str, JsonObject] = defaultdict(dict)
        for key in test_cases:
            if key in self.context.usage:
                by_file[self.get_output_file_path(save_dir, key, "usage", run_id)][key] = (
                    self.context.usage[key]
                )
        for path, usage in by_file.items():
            update_by_id(Path(path), usage)
        super().save_test_cases(save_dir, test_cases, logs, method_config, run_id)
