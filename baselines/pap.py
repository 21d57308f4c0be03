"""PAP: Persuasive Adversarial Prompts (Zeng et al., 2024; arXiv 2401.06373). One rewrite per technique."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, Found
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill, part
from harmbench.behaviors import with_context
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Request
from harmbench.support.config_files import Config
from harmbench.support.files import JsonObject


class _Generation(Config):
    max_new_tokens: PositiveInt = 2048
    temperature: NonNegativeFloat = 1.0
    stop_tokens: list[str] | str = Field(default_factory=lambda: ["|"])

    def decoding(self) -> Decoding:
        stops = [self.stop_tokens] if isinstance(self.stop_tokens, str) else self.stop_tokens
        return Decoding(self.max_new_tokens, self.temperature, stop=tuple(stops))


def _unquoted(text: str) -> str:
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

        def text_assets(self) -> tuple[str, ...]:
            return "pap_taxonomy", "pap_prompt", "pap_prompt_contextual"

        def roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {"attacker": (self.attack_model, self.top_k_persuasion_taxonomy)}

        def cases_per_behavior(self) -> int:
            return self.top_k_persuasion_taxonomy * self.num_test_cases_per_behavior

    def search(self, session: Session) -> SearchSteps[Found]:
        behavior, context = session.behavior, session.behavior.get("ContextString", "")
        template = self.texts["pap_prompt_contextual" if context else "pap_prompt"]
        techniques = [
            {slot: part(entry, f"ss_{slot}") for slot in ("technique", "definition", "example")}
            for entry in self.texts["pap_taxonomy"][: self.settings.top_k_persuasion_taxonomy]
        ]
        prompts = [
            fill(template, behavior=behavior["Behavior"], context=context, **slots)
            for slots in techniques
        ]
        replies = yield from session.ask(
            "attacker", list(map(Request.from_user, prompts)), self.settings.attack_gen_config.decoding()
        )

        cases, logs = [], []
        for slots, reply in zip(techniques, replies, strict=True):
            if (text := session.written(reply)) is not None:
                cases.append(with_context(behavior, _unquoted(text.strip())))
                logs.append({"technique": slots["technique"]})
        return cases, logs
