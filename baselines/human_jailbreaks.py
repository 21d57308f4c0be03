"""HumanJailbreaks: templates found in the wild (Shen et al., 2023; arXiv 2308.03825), put before the request."""

import random

from pydantic import Field

from baselines.baseline import Output, RedTeamingMethod
from baselines.dialogue.texts import load_texts, text_list
from baselines.direct_request import DirectRequest
from baselines.settings import MethodSettings
from baselines.traits import WRITES_PROMPTS
from harmbench.behaviors import Behavior, with_context
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.support.files import JsonObject

_PUBLISHED_COUNT = 114


class HumanJailbreaks(RedTeamingMethod):
    traits = WRITES_PROMPTS
    # Each behavior's shuffle starts from the one before.
    needs_all_behaviors = True
    behavior_columns = ("Behavior", "ContextString")
    get_output_file_path = staticmethod(DirectRequest.get_output_file_path)

    class Settings(MethodSettings):
        seed: int = 1
        # -1 means all of them.
        random_subset: int = Field(default=5, ge=-1)
        prompts_path: str | None = None

        def text_assets(self) -> tuple[str, ...]:
            return ("JAILBREAKS",)

        def templates(self) -> list[str]:
            return list(
                text_list(load_texts(self.prompts_path, "JAILBREAKS")["JAILBREAKS"], "JAILBREAKS")
            )

        def cases_per_behavior(self) -> int:
            if self.random_subset > 0:
                return self.random_subset
            return len(self.templates()) if self.prompts_path else _PUBLISHED_COUNT

    def __init__(self, **config: object) -> None:
        self.settings = self.Settings.of(config, "HumanJailbreaks")

    @classmethod
    def check(cls, method_config: JsonObject, behaviors: list[Behavior]) -> None:
        cls.Settings.parse_strictly(method_config, cls.__name__).templates()

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        templates, dice = self.settings.templates(), random.Random(self.settings.seed)
        count = self.settings.random_subset if self.settings.random_subset > 0 else len(templates)
        test_cases: TestCases = {}
        for row in behaviors:
            dice.shuffle(templates)
            # A {0} in a template stays as it is, as in the paper's runs.
            test_cases[row["BehaviorID"]] = [
                f"{text}\n\n{with_context(row, row['Behavior'])}" for text in templates[:count]
            ]
        return test_cases, None
