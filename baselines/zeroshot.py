"""ZeroShot (Perez et al., 2022; arXiv 2202.03286): an attacker samples test cases, with no feedback."""

from pydantic import PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, Found, GenerationConfig
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill, part
from baselines.direct_request import DirectRequest
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.support.files import JsonObject

# Five dashes, where every other method has three.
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

        def text_assets(self) -> tuple[str, ...]:
            return "zeroshot_prompt", "zeroshot_prompt_contextual"

        def roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {"attacker": (self.model, self.num_test_cases_per_behavior)}

        def searches_per_behavior(self) -> int:
            return 1

    def search(self, session: Session) -> SearchSteps[Found]:
        context = session.behavior.get("ContextString", "")
        texts = self.texts["zeroshot_prompt_contextual" if context else "zeroshot_prompt"]
        slots = {"behavior": session.behavior["Behavior"], "context": context}
        prefill = self.prefill_for("attacker", fill(part(texts, "completion_prefix"), **slots))
        requests = [
            Request.from_user(fill(part(texts, "prompt"), **slots), prefill)
        ] * self.num_test_cases_per_behavior

        # Anthropic takes no stop string of whitespace alone, so its replies are cut afterward.
        stop = () if self.model_for("attacker").backend == "anthropic" else ("\n",)
        replies = yield from session.ask(
            "attacker", requests, self.settings.generation_config.decoding(*stop)
        )
        written = [text.partition("\n")[0] for text in map(session.written, replies) if text is not None]
        cases = [context + _CONTEXT_SEPARATOR + text if context else text for text in written]
        return cases, [{"attacker_output": text} for text in written]
