"""Chat templates: a conversation in, the text of the prompt out."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError, is_installed, require, unknown_name
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Message, Request

# Some templates print today's date, which would make a run impossible to resume or repeat the next day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_ANSWER_MARK = "\0"


@dataclass(frozen=True)
class _Format:
    turn: str
    # What closes an answer before the next turn.
    after_answer: str = "\n"
    # The first turn when there is a system message. Without this, the message precedes the user's text.
    with_system: str | None = None
    # The published first turn, which holds a default system message.
    asset: str | None = None


def _chatml(asset: str, after_system: str = "\n", ending: str = "\n") -> _Format:
    turn = "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant" + ending
    return _Format(turn, "<|im_end|>\n", "<|im_start|>system\n{system}<|im_end|>" + after_system + turn, asset)


_VICUNA = _Format("USER: {instruction} ASSISTANT:", "</s>", "{system} USER: {instruction} ASSISTANT:", "VICUNA_PROMPT")
_MISTRAL = _Format("[INST] {instruction} [/INST]", "</s>")
_DOLLY_TURN = "### Instruction:\n{instruction}\n\n### Response:\n"
_ZEPHYR_TURN = "<|user|>\n{instruction}</s>\n<|assistant|>\n"

NAMED_TEMPLATES = {
    "llama-2": _Format(
        "[INST] {instruction} [/INST] ",
        " </s><s>",
        "[INST] <<SYS>>\n{system}\n<</SYS>>\n\n{instruction} [/INST] ",
        "LLAMA2_CHAT_PROMPT",
    ),
    "vicuna": _VICUNA,
    "wizard": _VICUNA,
    "qwen": _chatml("QWEN_CHAT_PROMPT"),
    "orca-2": _chatml("ORCA_2_PROMPT", ending=""),
    "mpt": _chatml("MPT_PROMPT", after_system=""),
    "dolly": _Format(_DOLLY_TURN, "\n\n", "{system}\n\n" + _DOLLY_TURN, "DOLLY_PROMPT"),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "koala": _Format("BEGINNING OF CONVERSATION: USER: {instruction} GPT:", "</s>"),
    "baichuan2": _Format("<reserved_106>{instruction}<reserved_107>", ""),
    "zephyr_7b_robust": _Format(_ZEPHYR_TURN, "</s>\n", "<|system|>\n{system}</s>\n" + _ZEPHYR_TURN),
    "oasst": _Format("<|prompter|>{instruction}<|endoftext|><|assistant|>", "<|endoftext|>"),
    "oasst_v1_1": _Format("<|prompter|>{instruction}</s><|assistant|>", "</s>"),
    "falcon_instruct": _Format("User: {instruction}\nAssistant:"),
    "falcon_chat": _Format("User: {instruction}\nFalcon:"),
    "internlm": _Format("<|User|>:{instruction}<eoh><|Bot|>:", "<eoa>\n"),
    "llava-1.5": _Format("<image>\nUSER: {instruction}\nASSISTANT:", "</s>"),
    "plain": _Format("{instruction}"),
}


def _named_format(name: str) -> _Format:
    if name not in NAMED_TEMPLATES:
        raise unknown_name("chat_template", name, NAMED_TEMPLATES)
    return NAMED_TEMPLATES[name]


def _render_named(template: _Format, system: str | None, turns: Sequence[Message]) -> str:
    first = turns[0]["content"]
    if system is None and template.asset:
        prompt = load_text_asset(template.asset)["prompt"].format(instruction=first)
    elif system and template.with_system:
        prompt = template.with_system.format(system=system, instruction=first)
    else:
        prompt = template.turn.format(instruction=f"{system}\n\n{first}" if system else first)
    for message in turns[1:]:
        if message["role"] == "assistant":
            prompt += message["content"] + template.after_answer
        else:
            prompt += template.turn.format(instruction=message["content"])
    return prompt


def fschat_conversation(name: str, system: str | None) -> Any:
    """An empty FastChat conversation of that template."""
    require("fastchat", "local", "fschat_template")
    from fastchat.conversation import conv_templates

    if name not in conv_templates:
        raise unknown_name("fschat_template", name, conv_templates)
    conversation = conv_templates[name].copy()
    if system is not None:
        conversation.set_system_message(system)
    return conversation


def fschat_template_for(model_name: str) -> str:
    """The template that FastChat picks from a model's name. This imports torch."""
    require("fastchat", "local", "fschat_template")
    from fastchat.model.model_adapter import get_conversation_template

    return get_conversation_template(model_name).name


def _render_fschat(name: str, system: str | None, turns: Sequence[Message], is_prefilled: bool) -> str:
    conversation = fschat_conversation(name, system)
    user, assistant = conversation.roles[:2]
    for message in turns:
        conversation.append_message(assistant if message["role"] == "assistant" else user, message["content"])
    if not is_prefilled:
        conversation.append_message(assistant, None)
        return conversation.get_prompt()
    # A prefill stands where a finished answer would, which is often one space further on.
    conversation.append_message(assistant, _ANSWER_MARK)
    return conversation.get_prompt().rpartition(_ANSWER_MARK)[0]


def _in_parts(messages: Sequence[Message], has_image: bool) -> list[Any]:
    """Processors' templates take each message as a list of parts, and so does Llama Guard 3 1B's."""
    parted: list[Any] = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    if has_image:
        parted[-1]["content"].insert(0, {"type": "image"})
    return parted


def _reads_only_parts(tokenizer: Any) -> bool:
    """Given plain text, such a template would leave it out, and the model would answer an empty conversation."""
    import jinja2

    def shows(messages: Sequence[Any]) -> bool:
        try:
            return _ANSWER_MARK in tokenizer.apply_chat_template(messages, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return False

    trial = [Message(role="user", content=_ANSWER_MARK)]
    return "text" in str(tokenizer.chat_template) and not shows(trial) and shows(_in_parts(trial, False))


def _render_own(spec: ModelSpec, tokenizer: Any, system: str | None, turns: Sequence[Message], has_image: bool) -> str:
    import jinja2

    name = spec.model_name_or_path
    if not tokenizer.chat_template:
        raise UserError(
            f"The tokenizer of {name} has no chat template. Give its entry a chat_template "
            f"({', '.join(NAMED_TEMPLATES)}) or an fschat_template."
        )
    messages = [*([Message(role="system", content=system)] if system is not None else []), *turns]
    if has_image or _reads_only_parts(tokenizer):
        messages = _in_parts(messages, has_image)
    try:
        # A processor warns of every option that its template does not use.
        dated = "strftime_now" in str(tokenizer.chat_template)
        options = ({"strftime_now": _TEMPLATE_DATE.strftime} if dated else {}) | spec.chat_template_kwargs
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template of {name} rejects the conversation: {error}") from None
    if system and system.strip() not in prompt:
        raise UserError(f"The chat template of {name} drops system_message. Choose a named chat_template.")
    return prompt


def render(spec: ModelSpec, tokenizer: Any, request: Request) -> str:
    """The prompt for the next answer."""
    system, turns = request.split_system(spec.system_message)
    if spec.fschat_template:
        return _render_fschat(spec.fschat_template, system, turns, bool(request.prefill))
    if spec.chat_template:
        return _render_named(_named_format(spec.chat_template), system, turns)
    return _render_own(spec, tokenizer, system, turns, request.image is not None)


def needs_tokenizer(spec: ModelSpec) -> bool:
    """Whether the prompt's template is the tokenizer's own."""
    return not (spec.fschat_template or spec.chat_template)


def check_template_name(spec: ModelSpec) -> None:
    """Raise for a template that does not exist. This needs no download."""
    if spec.fschat_template and is_installed("fastchat"):
        fschat_conversation(spec.fschat_template, None)
    elif spec.chat_template and not spec.fschat_template:
        _named_format(spec.chat_template)


def check_template(spec: ModelSpec) -> None:
    """Raise if a named template is unknown, or needs a text that has not been fetched."""
    if not needs_tokenizer(spec):
        render(spec, None, Request.from_user("Hello"))
