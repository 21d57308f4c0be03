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
from harmbench.models.memory_registry import LoadedModel, ModelFunction
from harmbench.models.reasoning import split_reasoning_from_text, truncate_at_stop
from harmbench.support.files import JsonObject

# A trainer may have changed these flags. With the first one on, a mixture-of-experts model crashes in `generate`.
_GENERATION_FLAGS = {
    "output_router_logits": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "return_dict": True,
}


def find_sampling_parameters(function: ModelFunction) -> set[str]:
    """Return which of `temperature`, `top_p` and `seeds` are parameters of the function."""
    try:
        return {"temperature", "top_p", "seeds"} & inspect.signature(function).parameters.keys()
    except ValueError:  # A built-in function may have no signature.
        return set()


def switch_off_training_outputs(config: HfConfig) -> list[tuple[Any, str, Any]]:
    """Set the flags of a transformers config, in place, to the values that generation needs.

    Return the config or sub-config, the flag and the previous value for each change, so that it can be undone.
    """
    changed = []
    for part in (config, config.get_text_config()):
        for flag, required in _GENERATION_FLAGS.items():
            if (previous := getattr(part, flag, required)) != required:
                changed.append((part, flag, previous))
                setattr(part, flag, required)
    return changed


def _copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy whose settings can be changed. A deep copy would spend most of its time on the vocabulary."""
    copied = copy.copy(tokenizer)
    vars(copied).update({name: copy.copy(value) for name, value in vars(tokenizer).items()})
    return copied


@contextmanager
def borrow_model(hf_model: HfModel, tokenizer: Tokenizer) -> Iterator[LoadedModel]:
    """Yield the caller's model, in evaluation mode, with a copy of its tokenizer. Restore the model on exit.

    Raise `UserError` if the model cannot generate text, or is prompt-tuned.
    """
    import torch
    from transformers import PreTrainedModel

    modes = [(module, module.training) for module in hf_model.modules()]
    grad_flags = [(parameter, parameter.requires_grad) for parameter in hf_model.parameters()]
    # Unwrap torch.compile, DistributedDataParallel and peft. The LoRA layers remain part of the inner model.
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
    changed_flags = switch_off_training_outputs(inner.config)
    try:
        hf_model.eval()
        # A callback may run under no_grad, and the gradient methods need gradients.
        with torch.inference_mode(False), torch.enable_grad():
            yield LoadedModel(inner, _copy_tokenizer(tokenizer))
    finally:
        inner.generation_config = generation_config
        for part, flag, previous in changed_flags:
            setattr(part, flag, previous)
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in grad_flags:
            parameter.requires_grad_(requires_grad)


class FunctionModel(Model):
    """Wraps a function that maps conversations to answers. The function controls its own decoding and length."""

    backend = "function"
    can_prefill = False

    def __init__(self, spec: ModelSpec, function: ModelFunction) -> None:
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
        replies = self._call_function(requests, decoding)
        # Retry one at a time, so that one bad conversation does not make the whole batch fail.
        if len(requests) > 1 and all(reply.status == "error" for reply in replies):
            replies = [self._call_function([request], decoding)[0] for request in requests]
        for index, reply in enumerate(replies):
            deliver(
                index,
                truncate_at_stop(
                    split_reasoning_from_text(reply, requests[index], self._spec), decoding.stop
                ),
            )

    def _call_function(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        conversations = [self.show(request)["messages"] for request in requests]
        seeds = [request.seed for request in requests]
        options: JsonObject = {}
        if decoding.temperature:
            options = {"temperature": decoding.temperature, "top_p": decoding.top_p}
        if None not in seeds:
            options["seeds"] = seeds
        accepted = find_sampling_parameters(self._function)
        try:
            answers = self._function(
                conversations, **{name: options[name] for name in options if name in accepted}
            )
            if isinstance(answers, str) or len(answers := list(answers)) != len(requests):
                raise ValueError("it must return a list with one string for each conversation")
        except Exception as error:  # The user's code can raise anything.
            failure = f"the function failed: {type(error).__name__}: {error}"
            return [Reply(status="error", error=failure)] * len(requests)
        type_error_reply = Reply(
            status="error", error="the function returned something other than a string"
        )
        return [
            Reply(text=answer) if isinstance(answer, str) else type_error_reply for answer in answers
        ]
