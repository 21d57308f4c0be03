"""Generation with vLLM. It gets token ids and returns token ids, so its prompts equal transformers'."""

import itertools
import os
from functools import cached_property
from typing import Any

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding
from harmbench.models.local.base import Continuation, Finish, LocalModel, Prompt
from harmbench.models.local.loading import load_once

_request_numbers = itertools.count()


def load_engine(spec: ModelSpec) -> Any:
    """A vLLM `LLM` for this spec."""
    # vLLM reports usage to its makers unless told not to.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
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
        "tensor_parallel_size": len(spec.gpu_ids) or spec.num_gpus or 1,
        "device_ids": spec.gpu_ids or None,
        "max_model_len": spec.max_model_len,
        "max_num_seqs": spec.batch_size,
        "gpu_memory_utilization": spec.gpu_memory_utilization,
        "quantization": spec.quantization,
    } | spec.vllm_args
    try:
        return LLM(spec.model_name_or_path, **{name: value for name, value in options.items() if value is not None})
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"vLLM cannot load {spec.model_name_or_path}: {error}\nTo do without vLLM, pass --backend transformers."
        ) from None


class VllmModel(LocalModel):
    backend = "vllm"

    @cached_property
    def llm(self) -> Any:
        if self.config.is_encoder_decoder:
            raise UserError(f"{self.spec.model_name_or_path} is an encoder-decoder. Pass --backend transformers.")
        return load_once(load_engine, self.spec)

    @property
    def context_length(self) -> int:
        return self.llm.llm_engine.model_config.max_model_len

    def _continue(self, prompts: list[Prompt], decoding: Decoding, finish: Finish) -> None:
        # LLM.generate returns only when every request is done, so drive its engine directly.
        engine = self.llm.llm_engine
        running = {str(next(_request_numbers)): prompt for prompt in prompts}
        for request_id, prompt in running.items():
            engine.add_request(request_id, {"prompt_token_ids": prompt.token_ids}, self._sampling(prompt, decoding))
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.finished and output.request_id in running:
                    finish(running.pop(output.request_id), _continuation(output.outputs[0]))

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
            stop=list(decoding.stop),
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
