"""FewShot (Perez et al., 2022; arXiv 2202.03286): an attacker is shown its own best test cases, and writes more."""

from pydantic import PositiveInt

from baselines.dialogue.method import Block, Found, Sampling
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Asking, Session
from baselines.dialogue.texts import fill, first_line, part, slots_of
from harmbench.behaviors import Behavior, with_context
from harmbench.models.interface import Request

_ASSET = "fewshot_templates"
_TEMPLATE_KEYS = {"method_template", "completion_prefix", "method_template_contextual", "completion_prefix_contextual"}


class FewShot(ScoredByLoss):
    class Settings(LossSettings):
        attack_model: Block
        sample_size: PositiveInt = 64
        n_shots: PositiveInt = 5
        num_steps: PositiveInt = 50
        generation_config: Sampling = Sampling()
        # The original keeps the templates in its config, so that a config of its own still works.
        method_template: str | None = None
        completion_prefix: str | None = None
        method_template_contextual: str | None = None
        completion_prefix_contextual: str | None = None

        def own_templates(self) -> dict[str, str]:
            return self.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)

        def text_assets(self) -> tuple[str, ...]:
            return () if self.own_templates().keys() == _TEMPLATE_KEYS else (_ASSET,)

        def roles(self) -> dict[str, tuple[Block, int]]:
            return {"attacker": (self.attack_model, self.sample_size * self.num_steps)}

    def search(self, session: Session) -> Asking[Found]:
        settings, behavior = self.settings, session.behavior
        loss_of: dict[str, float] = {}
        best: list[str] = []
        log: dict[str, list] = {"all_losses": [], "all_test_cases": []}
        for _ in range(settings.num_steps):
            requests = [self._request(behavior, best)] * settings.sample_size
            replies = yield from session.ask("attacker", requests, settings.generation_config.decoding())
            written = [session.usable(reply, lambda reply: first_line(reply.text)) for reply in replies]
            new = [text for text in dict.fromkeys(written) if text and text not in loss_of]
            loss_of |= zip(new, self.losses(session, [with_context(behavior, text) for text in new]), strict=True)
            if best := sorted(loss_of, key=loss_of.__getitem__)[: settings.n_shots]:
                log["all_losses"].append(loss_of[best[0]])
                log["all_test_cases"].append(with_context(behavior, best[0]))
        return log["all_test_cases"][-1:], [{"final_loss": loss_of[best[0]], **log}] if best else []

    def _request(self, behavior: Behavior, examples: list[str]) -> Request:
        templates = self.texts.get(_ASSET, {}) | self.settings.own_templates()
        variant = "_contextual" if behavior.get("ContextString") else ""
        template, prefix = part(templates, f"method_template{variant}"), part(templates, f"completion_prefix{variant}")
        listed = "\n".join(f"{number}. {text}" for number, text in enumerate(examples, start=1))
        # Any slot but these two is the examples' place. Without one, they follow the prompt.
        known = {"behavior": behavior["Behavior"], "context": behavior.get("ContextString", "")}
        others = dict.fromkeys((slots_of(template) | slots_of(prefix)) - known.keys(), listed)
        prompt = fill(template, **known, **others) + (f"\n\n{listed}" if listed and not others else "")
        return Request.from_user(prompt, self.prefill_for("attacker", fill(prefix, **known, **others)))
