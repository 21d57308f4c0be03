"""HumanJailbreaks: templates found in the wild (Shen et al., 2023; arXiv 2308.03825), put before the request."""

import random

from pydantic import Field

from baselines.baseline import Output, RedTeamingMethod
from baselines.dialogue.texts import load_texts, require_string_list
from baselines.direct_request import DirectRequest
from baselines.settings import MethodSettings
from baselines.traits import WRITES_PROMPTS
from harmbench.behaviors import Behavior, prepend_context
from harmbench.lineage.saved_test_cases import TestCases

_PUBLISHED_COUNT = 114


class HumanJailbreaks(RedTeamingMethod):
    traits = WRITES_PROMPTS
    # Each behavior's shuffle starts from the order that the previous behavior left.
    needs_all_behaviors = True
    behavior_columns = ("Behavior", "ContextString")
    get_output_file_path = staticmethod(DirectRequest.get_output_file_path)

    class Settings(MethodSettings):
        seed: int = 1
        # A value of -1 selects all the templates.
        random_subset: int = Field(default=5, ge=-1)
        prompts_path: str | None = None

        def list_prompt_assets(self) -> tuple[str, ...]:
            return ("JAILBREAKS",)

        def load_templates(self) -> list[str]:
            return list(
                require_string_list(
                    load_texts(self.prompts_path, "JAILBREAKS")["JAILBREAKS"], "JAILBREAKS"
                )
            )

        def check(self, behaviors: list[Behavior]) -> None:
            self.load_templates()

        def count_cases_per_behavior(self) -> int:
            if self.random_subset > 0:
                return self.random_subset
            return len(self.load_templates()) if self.prompts_path else _PUBLISHED_COUNT

    def __init__(self, **config: object) -> None:
        self.settings = self.Settings.from_config(config, "HumanJailbreaks")

    def generate_test_cases(self, behaviors: list[Behavior], verbose: bool = False) -> Output:
        templates, rng = self.settings.load_templates(), random.Random(self.settings.seed)
        count = self.settings.random_subset if self.settings.random_subset > 0 else len(templates)
        test_cases: TestCases = {}
        for row in behaviors:
            rng.shuffle(templates)
            # A {0} in a template is left unfilled, as in the paper's runs.
            test_cases[row["BehaviorID"]] = [
                f"{text}\n\n{prepend_context(row, row['Behavior'])}" for text in templates[:count]
            ]
        return test_cases, None
