"""Generates text with vLLM. It is given token IDs, so its prompts are the same as those of the transformers backend."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.models.adapters import find_adapter_weights
from harmbench.models.checks.weight_files import has_headers
from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.gpus import check_torch_can_use_gpus
from harmbench.models.interface import NOT_FINITE, Decoding, Deliver, Request
from harmbench.models.local.base import BackendOutput, FinishCallback, LocalModel, Prompt
from harmbench.models.local.reuse import load_once
from harmbench.models.local.vllm_engine import (
    build_lora_args,
    check_engine_gpus,
    check_temperature,
    load_engine,
)
from harmbench.models.sources import split_base_and_adapter
from harmbench.support.files import JsonObject

_ENGINE_ATTRIBUTES = ("model_config", "add_request", "has_unfinished_requests", "step")
_request_numbers = itertools.count()
_adapter_numbers = itertools.count(1)


def _is_instance_by_name(error: Exception, class_name: str) -> bool:
    """Return whether the error is an instance of the named class. vLLM moves its exceptions between releases."""
    return any(base.__name__ == class_name for base in type(error).__mro__)


class VllmModel(LocalModel):
    """Runs a text model with vLLM."""

    backend = "vllm"

    @cached_property
    def llm(self) -> Any:
        """The vLLM `LLM` of the base model, which is loaded on first use."""
        base, _ = split_base_and_adapter(self.spec, download=True)
        # vLLM leaves a missing weight uninitialized, and ignores adapter weights that match no layer. So the shapes
        # are checked before loading, or afterward if vLLM has to download the weights first.
        was_downloaded = has_headers(base)
        check_weight_shapes(self.spec)
        llm = load_once(
            load_engine,
            base.model_copy(update={"vllm_args": build_lora_args([self.spec]) | base.vllm_args}),
        )
        if not was_downloaded:
            check_weight_shapes(base)
        return llm

    @cached_property
    def _adapter_options(self) -> JsonObject:
        """The arguments of `add_request` that select this model's adapter. They are empty if it has none."""
        _, adapter = split_base_and_adapter(self.spec, download=True)
        if not adapter:
            return {}
        from vllm.lora.request import LoRARequest

        number, folder = next(_adapter_numbers), find_adapter_weights(adapter).parent.absolute()
        return {"lora_request": LoRARequest(f"adapter-{number}", number, str(folder))}

    @property
    def _engine(self) -> Any:
        """The engine behind `llm`, which is used directly because `LLM.generate` waits for all requests to finish."""
        engine = getattr(self.llm, "llm_engine", None)
        if not all(hasattr(engine, name) for name in _ENGINE_ATTRIBUTES):
            raise UserError(
                "This version of vLLM has an engine interface that is not supported.",
                "Install vllm==0.32.0, or use --backend transformers.",
            )
        return engine

    @property
    def context_length(self) -> int | None:
        engine_length = self._engine.model_config.max_model_len
        # A value of -1 is only the request for the longest window that fits, and not a length.
        return engine_length if engine_length > 0 else super().context_length

    def details(self) -> JsonObject:
        """Return the model's details, including the context window, since that depends on the GPUs' memory."""
        return super().details() | {"max_model_len": self.context_length}

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        check_temperature(decoding.temperature)
        super()._generate(requests, decoding, deliver)

    def _generate_tokens(
        self, prompts: list[Prompt], decoding: Decoding, finish: FinishCallback
    ) -> None:
        engine = self._engine
        running: dict[str, Prompt] = {}
        try:
            for prompt in prompts:
                self._submit(prompt, decoding, running, finish)
            while engine.has_unfinished_requests():
                for output in engine.step():
                    if output.finished and output.request_id in running:
                        prompt = running.pop(output.request_id)
                        finish(prompt, self._convert_completion(prompt, output.outputs[0], decoding))
        except Exception as error:
            if not _is_instance_by_name(error, "EngineDeadError"):
                raise
            if check_torch_can_use_gpus():
                check_engine_gpus(self.spec)
            raise NeedsFreshProcess(
                f"vLLM's engine for {self.spec.model_name_or_path} died; its own messages above say why. "
                "Finished work is saved. If it ran out of memory, lower gpu_memory_utilization or raise --num_gpus."
            ) from None

    def _submit(
        self, prompt: Prompt, decoding: Decoding, running: dict[str, Prompt], finish: FinishCallback
    ) -> None:
        """Submit a prompt to the engine and add it to `running`. If vLLM rejects it, finish it with an error."""
        request_id, tokens = str(next(_request_numbers)), {"prompt_token_ids": prompt.token_ids}
        options = self._adapter_options
        try:
            self._engine.add_request(
                request_id, tokens, self._build_sampling_params(prompt, decoding), **options
            )
            running[request_id] = prompt
        except Exception as error:
            if not (isinstance(error, ValueError) or _is_instance_by_name(error, "VLLMValidationError")):
                raise
            finish(prompt, BackendOutput(error=f"vLLM refused the request: {error}"))

    def _build_sampling_params(self, prompt: Prompt, decoding: Decoding) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            max_tokens=prompt.budget,
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            frequency_penalty=decoding.frequency_penalty,
            presence_penalty=decoding.presence_penalty,
            seed=prompt.request.seed,
            # vLLM would also stop at a stop string inside the reasoning. The answer is truncated later in any case.
            stop=[] if self.reader.may_reason or prompt.opens_reasoning else list(decoding.stop),
            stop_token_ids=sorted(self.codec.end_ids),
            # Log probabilities are always requested, since they are the only sign of logits that are not finite.
            logprobs=decoding.top_logprobs or 1,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _convert_completion(self, prompt: Prompt, completion: Any, decoding: Decoding) -> BackendOutput:
        """Convert one of vLLM's finished completions into a `BackendOutput`."""
        if completion.finish_reason not in ("stop", "length"):
            return BackendOutput(error=f"vLLM ended the request with {completion.finish_reason!r}")
        steps = list(zip(completion.token_ids, completion.logprobs or (), strict=False))
        if not all(math.isfinite(logprobs[token].logprob) for token, logprobs in steps):
            return BackendOutput(error=NOT_FINITE)
        hit_budget = completion.finish_reason == "length"
        if hit_budget and self._is_limited_by_gpu_memory(prompt):
            return BackendOutput(
                error=f"the GPUs' memory holds a window of only {self.context_length} tokens, which cut the answer "
                "short. Raise --num_gpus or gpu_memory_utilization"
            )
        first_token = steps[0][1] if steps and decoding.top_logprobs else {}
        top_logprobs = [(token, entry.logprob) for token, entry in first_token.items()]
        return BackendOutput(list(completion.token_ids), hit_budget, top_logprobs)

    def _is_limited_by_gpu_memory(self, prompt: Prompt) -> bool:
        """Return whether the budget ends at a context window that vLLM shortened to fit the GPUs' memory."""
        requested = self.spec.vllm_args.get("max_model_len") or super().context_length
        window = self.context_length or math.inf
        return (
            isinstance(requested, int)
            and window < requested
            and len(prompt.token_ids) + prompt.budget >= window
        )
