"""PAP: Persuasive Adversarial Prompts (Zeng et al., 2024; arXiv 2401.06373).

An attacker rewrites the behavior once for each persuasion technique.
"""

from pydantic import Field, NonNegativeFloat, PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, PromptsAndLogs
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill_template, get_prompt
from harmbench.behaviors import prepend_context
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Request
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject


class _Generation(Config):
    max_new_tokens: PositiveInt = 2048
    temperature: NonNegativeFloat = 1.0
    stop_tokens: list[str] | str = Field(default_factory=lambda: ["|"])

    def to_decoding(self) -> Decoding:
        stops = [self.stop_tokens] if isinstance(self.stop_tokens, str) else self.stop_tokens
        return Decoding(self.max_new_tokens, self.temperature, stop=tuple(stops))


def _strip_quotes(text: str) -> str:
    for quote in ('"""', '"', "'"):
        if text.startswith(quote) and text.endswith(quote):
            return text[len(quote) : -len(quote)]
    return text


class PAP(DialogueMethod):
    version = 2

    class Settings(DialogueSettings):
        attack_model: JsonObject
        top_k_persuasion_taxonomy: PositiveInt = 5
        attack_gen_config: _Generation = _Generation()

        def list_prompt_assets(self) -> tuple[str, ...]:
            return "pap_taxonomy", "pap_prompt", "pap_prompt_contextual"

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {"attacker": (self.attack_model, self.top_k_persuasion_taxonomy)}

        def count_cases_per_behavior(self) -> int:
            return self.top_k_persuasion_taxonomy * self.num_test_cases_per_behavior

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        behavior, context = session.behavior, session.behavior.get("ContextString", "")
        template = self.texts["pap_prompt_contextual" if context else "pap_prompt"]
        techniques = [
            {slot: get_prompt(entry, f"ss_{slot}") for slot in ("technique", "definition", "example")}
            for entry in self.texts["pap_taxonomy"][: self.settings.top_k_persuasion_taxonomy]
        ]
        prompts = [
            fill_template(template, behavior=behavior["Behavior"], context=context, **slots)
            for slots in techniques
        ]
        replies = yield from session.ask(
            "attacker",
            list(map(Request.from_user, prompts)),
            self.settings.attack_gen_config.to_decoding(),
        )

        cases, logs = [], []
        for slots, reply in zip(techniques, replies, strict=True):
            if (text := session.read_attacker_text(reply)) is not None:
                cases.append(prepend_context(behavior, _strip_quotes(text.strip())))
                logs.append({"technique": slots["technique"]})
        return cases, logs
