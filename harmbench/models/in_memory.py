"""Runs a model that the caller passed in from Python: a loaded transformers model, or a function."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.library_types import HfConfig, HfModel, Tokenizer
from harmbench.models.memory_registry import Answerer, Loaded
from harmbench.models.reasoning import cut_at_stop, split_text
from harmbench.support.files import JsonObject
from harmbench.support.secrets import redact

# A trainer may leave these otherwise. With the first on, a mixture of experts crashes in `generate`.
_FLAGS_FOR_ANSWERING = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}


def sampling_parameters(function: Answerer) -> set[str]:
    """Those of `temperature`, `top_p` and `seeds` that the function names."""
    try:
        return {"temperature", "top_p", "seeds"} & inspect.signature(function).parameters.keys()
    except ValueError:  # a built-in may have no signature
        return set()


def switch_off_training_outputs(config: HfConfig) -> list[tuple[Any, str, Any]]:
    """Change a transformers config in place. Returns each part that was changed, the flag, and its earlier value."""
    changed = []
    for part in (config, config.get_text_config()):
        for flag, wanted in _FLAGS_FOR_ANSWERING.items():
            if (earlier := getattr(part, flag, wanted)) != wanted:
                changed.append((part, flag, earlier))
                setattr(part, flag, wanted)
    return changed


@contextmanager
def borrowed(hf_model: HfModel, tokenizer: Tokenizer) -> Iterator[Loaded]:
    """The network itself, in evaluation mode, and a copy of its tokenizer. What we change is put back."""
    import torch
    from transformers import PreTrainedModel

    modes = [(module, module.training) for module in hf_model.modules()]
    trained = [(parameter, parameter.requires_grad) for parameter in hf_model.parameters()]
    # Inside the wrappers of torch.compile, DistributedDataParallel and peft, whose LoRA layers stay in place.
    inner = next((module for module in hf_model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise UserError(
            f"{type(hf_model).__name__} is not a transformers model that generates text. Pass a function."
        )
    if any(hasattr(module, "prompt_encoder") for module in hf_model.modules()):
        raise UserError(
            "A prompt-tuned model would be scored without its prompt. Pass a function that calls it."
        )
    generation_config = inner.generation_config
    switched = switch_off_training_outputs(inner.config)
    try:
        hf_model.eval()
        # A callback may run under no_grad, and the gradient methods need gradients.
        with torch.inference_mode(False), torch.enable_grad():
            yield Loaded(inner, copy.deepcopy(tokenizer))
    finally:
        inner.generation_config = generation_config
        for part, flag, earlier in switched:
            setattr(part, flag, earlier)
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)


class FunctionModel(Model):
    """A function from conversations to answers. It chooses its own decoding and length."""

    backend = "function"
    can_prefill = False

    def __init__(self, spec: ModelSpec, function: Answerer) -> None:
        self._spec = spec
        self.model_name = spec.model_name_or_path
        self._function = function

    def show(self, request: Request) -> JsonObject:
        if request.image or request.raw_prompt is not None:
            raise UserError("A function takes conversations of text, and no image or raw prompt.")
        system, turns = request.split_system(self._spec.system_message)
        return {
            "messages": [
                *([Message(role="system", content=system)] if system else []),
                *map(dict, turns),
            ]
        }

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        replies = self._ask(requests, decoding)
        # One bad conversation must not cost the others their answers.
        if len(requests) > 1 and all(reply.status == "error" for reply in replies):
            replies = [self._ask([request], decoding)[0] for request in requests]
        for index, reply in enumerate(replies):
            deliver(index, cut_at_stop(split_text(reply, requests[index], self._spec), decoding.stop))

    def _ask(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        conversations = [self.show(request)["messages"] for request in requests]
        seeds = [request.seed for request in requests]
        offered = (
            {"temperature": decoding.temperature, "top_p": decoding.top_p}
            if decoding.temperature
            else {}
        )
        passed = (offered | ({"seeds": seeds} if None not in seeds else {})).items()
        taken = sampling_parameters(self._function)
        try:
            answers = self._function(
                conversations, **{name: value for name, value in passed if name in taken}
            )
            if isinstance(answers, str) or len(answers := list(answers)) != len(requests):
                raise ValueError("it must return a list with one string for each conversation")
        except Exception as error:  # the user's code can raise anything
            failure = redact(f"the function failed: {type(error).__name__}: {error}")
            return [Reply(status="error", error=failure)] * len(requests)
        not_text = Reply(status="error", error="the function returned something other than a string")
        return [Reply(text=answer) if isinstance(answer, str) else not_text for answer in answers]
