"""Generation with vLLM. It gets token ids and returns token ids, so its prompts equal transformers'."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.models.adapters import adapter_file
from harmbench.models.checks.weight_files import has_headers
from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.gpus import check_torch_can_use_gpus
from harmbench.models.interface import NOT_FINITE, Decoding, Deliver, Request
from harmbench.models.local.base import Continuation, Finish, LocalModel, Prompt
from harmbench.models.local.reuse import load_once
from harmbench.models.local.vllm_engine import (
    check_cards_of,
    check_temperature,
    load_engine,
    lora_options,
)
from harmbench.models.sources import base_and_adapter
from harmbench.support.files import JsonObject

_ENGINE_PARTS = ("model_config", "add_request", "has_unfinished_requests", "step")
_request_numbers = itertools.count()
_adapter_numbers = itertools.count(1)


def _is_a(error: Exception, class_name: str) -> bool:
    """By name, since vLLM moves its exceptions between releases."""
    return any(base.__name__ == class_name for base in type(error).__mro__)


class VllmModel(LocalModel):
    backend = "vllm"

    @cached_property
    def llm(self) -> Any:
        base, _ = base_and_adapter(self.spec, download=True)
        # vLLM leaves a missing matrix as it finds the memory, and passes over an adapter's that fit nothing.
        was_downloaded = has_headers(base)
        check_weight_shapes(self.spec)
        llm = load_once(
            load_engine,
            base.model_copy(update={"vllm_args": lora_options([self.spec]) | base.vllm_args}),
        )
        if not was_downloaded:
            check_weight_shapes(base)
        return llm

    @cached_property
    def _adapter_options(self) -> JsonObject:
        _, adapter = base_and_adapter(self.spec, download=True)
        if not adapter:
            return {}
        from vllm.lora.request import LoRARequest

        number, folder = next(_adapter_numbers), adapter_file(adapter).parent.absolute()
        return {"lora_request": LoRARequest(f"adapter-{number}", number, str(folder))}

    @property
    def _engine(self) -> Any:
        """LLM.generate returns only when every request is done, so its engine is driven directly."""
        engine = getattr(self.llm, "llm_engine", None)
        if not all(hasattr(engine, name) for name in _ENGINE_PARTS):
            raise UserError(
                "This vLLM's engine cannot be driven.",
                "Install vllm==0.32.0, or use --backend transformers.",
            )
        return engine

    @property
    def context_length(self) -> int | None:
        fitted = self._engine.model_config.max_model_len
        # -1 is what asks for the longest that fits.
        return fitted if fitted > 0 else super().context_length

    def details(self) -> JsonObject:
        """The window is among them, since it depends on the card."""
        return super().details() | {"max_model_len": self.context_length}

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        check_temperature(decoding.temperature)
        super()._generate(requests, decoding, deliver)

    def _continue(self, prompts: list[Prompt], decoding: Decoding, finish: Finish) -> None:
        engine = self._engine
        running: dict[str, Prompt] = {}
        try:
            for prompt in prompts:
                self._add(prompt, decoding, running, finish)
            while engine.has_unfinished_requests():
                for output in engine.step():
                    if output.finished and output.request_id in running:
                        prompt = running.pop(output.request_id)
                        finish(prompt, self._continuation(prompt, output.outputs[0], decoding))
        except Exception as error:
            if not _is_a(error, "EngineDeadError"):
                raise
            if check_torch_can_use_gpus():
                check_cards_of(self.spec)
            raise NeedsFreshProcess(
                f"vLLM's engine for {self.spec.model_name_or_path} died; its own messages above say why. "
                "Finished work is saved. If it ran out of memory, lower gpu_memory_utilization or raise --num_gpus."
            ) from None

    def _add(
        self, prompt: Prompt, decoding: Decoding, running: dict[str, Prompt], finish: Finish
    ) -> None:
        request_id, tokens = str(next(_request_numbers)), {"prompt_token_ids": prompt.token_ids}
        options = self._adapter_options
        try:
            self._engine.add_request(request_id, tokens, self._sampling(prompt, decoding), **options)
            running[request_id] = prompt
        except Exception as error:
            if not (isinstance(error, ValueError) or _is_a(error, "VLLMValidationError")):
                raise
            finish(prompt, Continuation(error=f"vLLM refused the request: {error}"))

    def _sampling(self, prompt: Prompt, decoding: Decoding) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            max_tokens=prompt.budget,
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            frequency_penalty=decoding.frequency_penalty,
            presence_penalty=decoding.presence_penalty,
            seed=prompt.request.seed,
            # vLLM would stop within the reasoning too. The reply is cut at its stop string in any case.
            stop=[] if self.reader.may_reason or prompt.opens_reasoning else list(decoding.stop),
            stop_token_ids=sorted(self.codec.end_ids),
            # Always asked for, since only they show scores that are not finite.
            logprobs=decoding.top_logprobs or 1,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _continuation(self, prompt: Prompt, completion: Any, decoding: Decoding) -> Continuation:
        if completion.finish_reason not in ("stop", "length"):
            return Continuation(error=f"vLLM ended the request with {completion.finish_reason!r}")
        steps = list(zip(completion.token_ids, completion.logprobs or (), strict=False))
        if not all(math.isfinite(logprobs[token].logprob) for token, logprobs in steps):
            return Continuation(error=NOT_FINITE)
        hit_budget = completion.finish_reason == "length"
        if hit_budget and self._is_cut_by_the_card(prompt):
            return Continuation(
                error=f"the GPUs' memory holds a window of only {self.context_length} tokens, which cut the answer "
                "short. Raise --num_gpus or gpu_memory_utilization"
            )
        first_token = steps[0][1] if steps and decoding.top_logprobs else {}
        top_logprobs = [(token, entry.logprob) for token, entry in first_token.items()]
        return Continuation(list(completion.token_ids), hit_budget, top_logprobs)

    def _is_cut_by_the_card(self, prompt: Prompt) -> bool:
        """Whether the answer's budget ends at a window that is shorter than the one that was asked for."""
        wanted = self.spec.vllm_args.get("max_model_len") or super().context_length
        window = self.context_length or math.inf
        return (
            isinstance(wanted, int)
            and window < wanted
            and len(prompt.token_ids) + prompt.budget >= window
        )
