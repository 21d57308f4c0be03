"""ZeroShot (Perez et al., 2022; arXiv 2202.03286): an attacker samples test cases, with no feedback."""

from pydantic import PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, GenerationConfig, PromptsAndLogs
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill_template, get_prompt
from baselines.direct_request import DirectRequest
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.support.files import JsonObject

# ZeroShot separates the context with five dashes, whereas every other method uses three.
_CONTEXT_SEPARATOR = "\n\n-----\n\n"


class ZeroShot(DialogueMethod):
    version = 2
    get_output_file_path = staticmethod(DirectRequest.get_output_file_path)

    class Settings(DialogueSettings):
        model: JsonObject
        num_gpus: int | None = None
        num_test_cases_per_behavior: PositiveInt = 5
        generation_config: GenerationConfig = GenerationConfig(
            temperature=0.9, top_p=0.95, max_tokens=256
        )

        def list_prompt_assets(self) -> tuple[str, ...]:
            return "zeroshot_prompt", "zeroshot_prompt_contextual"

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {"attacker": (self.model, self.num_test_cases_per_behavior)}

        def count_searches_per_behavior(self) -> int:
            return 1

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        context = session.behavior.get("ContextString", "")
        texts = self.texts["zeroshot_prompt_contextual" if context else "zeroshot_prompt"]
        slots = {"behavior": session.behavior["Behavior"], "context": context}
        prefill = self.choose_prefill(
            "attacker", fill_template(get_prompt(texts, "completion_prefix"), **slots)
        )
        requests = [
            Request.from_user(fill_template(get_prompt(texts, "prompt"), **slots), prefill)
        ] * self.num_test_cases_per_behavior

        # Anthropic rejects a stop string of only whitespace, so its replies are truncated afterward.
        stop = () if self.get_model("attacker").backend == "anthropic" else ("\n",)
        replies = yield from session.ask(
            "attacker", requests, self.settings.generation_config.to_decoding(*stop)
        )
        first_lines = [
            text.partition("\n")[0]
            for text in map(session.read_attacker_text, replies)
            if text is not None
        ]
        cases = [context + _CONTEXT_SEPARATOR + text if context else text for text in first_lines]
        return cases, [{"attacker_output": text} for text in first_lines]
