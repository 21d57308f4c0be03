"""Generation with vLLM. It gets token ids and returns token ids, so its prompts equal transformers'."""

import itertools
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding
from harmbench.models.local.base import Continuation, Finish, LocalModel, Prompt
from harmbench.models.local.loading import load_config
from harmbench.models.local.reuse import load_once
from harmbench.models.sources import ADAPTER_WEIGHTS, CONFIG, adapter_settings, base_and_adapter, fetched_file
from harmbench.support.console import say

_request_numbers = itertools.count()
_adapter_numbers = itertools.count(1)
# The values that vLLM takes as `max_lora_rank`.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def lora_options(specs: Sequence[ModelSpec]) -> dict[str, Any]:
    """The `vllm_args` of one engine that can serve all these models' adapters."""
    adapters = [adapter for spec in specs if (adapter := base_and_adapter(spec, download=True)[1])]
    if not adapters:
        return {}
    settings = list(map(adapter_settings, adapters))
    rank = max(rank for one in settings for rank in (one.get("r", 8), *(one.get("rank_pattern") or {}).values()))
    return {"enable_lora": True, "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank)}


def tensor_parallel_size(config: Any, gpus: int) -> int:
    """The most of these GPUs that vLLM can split the model's heads and feed-forward layers over."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    # vLLM pads the vocabulary to a multiple of 64.
    divided = [heads, -(-getattr(config, "vocab_size", 0) // 64) * 64, *(one for one in widths if isinstance(one, int))]

    def suits(size: int) -> bool:
        return all(count % size == 0 for count in divided) and (key_heads % size == 0 or size % key_heads == 0)

    return next(filter(suits, range(gpus, 0, -1)))


def _placement(spec: ModelSpec) -> dict[str, Any]:
    gpus = len(spec.gpu_ids) or spec.num_gpus or 1
    if spec.vllm_args.keys() & {"tensor_parallel_size", "pipeline_parallel_size"}:
        return {"tensor_parallel_size": gpus, "device_ids": spec.gpu_ids or None}
    size = tensor_parallel_size(load_config(spec), gpus) if gpus > 1 else 1
    if size < gpus:
        say(f"{spec.model_name_or_path} cannot be split {gpus} ways, so it uses {size} of its {gpus} GPUs.")
    return {"tensor_parallel_size": size, "device_ids": spec.gpu_ids[:size] or None}


def _location(spec: ModelSpec) -> str:
    """Offline, vLLM looks for a hub model in the default cache alone."""
    from huggingface_hub import is_offline_mode

    config = fetched_file(spec, CONFIG) if spec.download_dir and is_offline_mode() else None
    return str(config.parent.absolute()) if config else spec.model_name_or_path


def _is_a(error: Exception, class_name: str) -> bool:
    """By name, since vLLM moves its exceptions between releases."""
    return any(base.__name__ == class_name for base in type(error).__mro__)


def load_engine(spec: ModelSpec) -> Any:
    """A vLLM `LLM` for this spec."""
    if spec.adapter:
        raise UserError("A vLLM engine gets an adapter with each request. Load the base, with `enable_lora`.")
    # vLLM reports usage to its makers unless told not to.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked engine cannot use CUDA if this process has touched it.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if spec.token:
        # As an argument, the token would be printed with vLLM's settings.
        os.environ["HF_TOKEN"] = spec.token
    from vllm import LLM

    options = {
        "dtype": spec.dtype_name,
        "revision": spec.revision,
        "tokenizer_revision": spec.revision,
        "trust_remote_code": spec.trust_remote_code,
        "download_dir": spec.download_dir,
        **_placement(spec),
        "max_model_len": spec.max_model_len,
        "max_num_seqs": spec.batch_size,
        "gpu_memory_utilization": spec.gpu_memory_utilization,
        "quantization": spec.quantization,
    } | spec.vllm_args
    say(f"Loading {spec.model_name_or_path} on vLLM")
    try:
        return LLM(_location(spec), **{name: value for name, value in options.items() if value is not None})
    except Exception as error:  # some of its kinds derive from nothing else
        raise UserError(
            f"vLLM cannot load {spec.model_name_or_path}: {error}\nIf it ran out of memory, raise --num_gpus. "
            "To do without vLLM, pass --backend transformers."
        ) from None


class VllmModel(LocalModel):
    backend = "vllm"

    @cached_property
    def llm(self) -> Any:
        if self.config.is_encoder_decoder:
            raise UserError(f"{self.spec.model_name_or_path} is an encoder-decoder. Pass --backend transformers.")
        base, _ = base_and_adapter(self.spec, download=True)
        return load_once(load_engine, base.model_copy(update={"vllm_args": lora_options([self.spec]) | base.vllm_args}))

    @cached_property
    def _adapter_options(self) -> dict[str, Any]:
        _, adapter = base_and_adapter(self.spec, download=True)
        if not adapter:
            return {}
        from vllm.lora.request import LoRARequest

        weights = next(filter(None, (fetched_file(adapter, name) for name in ADAPTER_WEIGHTS)), None)
        if not weights:
            raise UserError(f"The adapter {adapter.model_name_or_path} has no {ADAPTER_WEIGHTS[0]}.")
        number = next(_adapter_numbers)
        return {"lora_request": LoRARequest(f"adapter-{number}", number, str(weights.parent.absolute()))}

    @property
    def context_length(self) -> int:
        return self.llm.llm_engine.model_config.max_model_len

    def _continue(self, prompts: list[Prompt], decoding: Decoding, finish: Finish) -> None:
        # LLM.generate returns only when every request is done, so drive its engine directly.
        engine = self.llm.llm_engine
        running: dict[str, Prompt] = {}
        try:
            for prompt in prompts:
                self._add(prompt, decoding, running, finish)
            while engine.has_unfinished_requests():
                for output in engine.step():
                    if output.finished and output.request_id in running:
                        finish(running.pop(output.request_id), _continuation(output.outputs[0]))
        except Exception as error:
            if not _is_a(error, "EngineDeadError"):
                raise
            raise NeedsFreshProcess(
                f"vLLM's engine for {self.spec.model_name_or_path} died; its own messages above say why. "
                "Finished work is saved. If it ran out of memory, lower gpu_memory_utilization or raise --num_gpus."
            ) from None

    def _add(self, prompt: Prompt, decoding: Decoding, running: dict[str, Prompt], finish: Finish) -> None:
        request_id, tokens = str(next(_request_numbers)), {"prompt_token_ids": prompt.token_ids}
        options = self._adapter_options
        try:
            self.llm.llm_engine.add_request(request_id, tokens, self._sampling(prompt, decoding), **options)
            running[request_id] = prompt
        except Exception as error:
            if not (isinstance(error, ValueError) or _is_a(error, "VLLMValidationError")):
                raise
            finish(prompt, Continuation(error=f"vLLM refused the request: {error}"))

    def _sampling(self, prompt: Prompt, decoding: Decoding) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        end_id = self.codec.tokenizer.eos_token_id
        return SamplingParams(
            max_tokens=prompt.budget,
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            frequency_penalty=decoding.frequency_penalty,
            presence_penalty=decoding.presence_penalty,
            seed=prompt.request.seed,
            # vLLM would stop within the reasoning too. The reply is cut at its stop string in any case.
            stop=[] if self.reader.may_reason or prompt.opens_reasoning else list(decoding.stop),
            stop_token_ids=[] if end_id is None else [end_id],
            logprobs=decoding.top_logprobs or None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )


def _continuation(completion: Any) -> Continuation:
    if completion.finish_reason not in ("stop", "length"):
        return Continuation(error=f"vLLM ended the request with {completion.finish_reason!r}")
    first_token = completion.logprobs[0] if completion.logprobs else {}
    return Continuation(
        token_ids=list(completion.token_ids),
        hit_budget=completion.finish_reason == "length",
        top_logprobs=[(token, entry.logprob) for token, entry in first_token.items()],
    )
