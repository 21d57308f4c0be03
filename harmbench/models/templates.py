"""Renders a conversation into the text of a prompt with a named, FastChat or Jinja chat template."""

import contextlib
import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from harmbench.assets.store import load_text_asset
from harmbench.errors import UserError, abbreviate_list, is_installed, nearest, require
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Message, Request
from harmbench.models.library_types import Tokenizer
from harmbench.runs.conversations import remove_tool_messages, shorten_call_ids
from harmbench.runs.tool_calls import parse_arguments
from harmbench.support.files import read_text

# Some templates print today's date, which would make a run impossible to resume or repeat the next day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_ANSWER_MARK = "\0"
# Templates and parsers store a message's reasoning under one of these keys.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PROBE_TEXT = "trial7text"
_JINJA_MARK = re.compile(r"\{[{%]")


@dataclass(frozen=True)
class _NamedTemplate:
    turn: str
    # This text closes an answer before the next turn.
    after_answer: str = "\n"
    # This is the first turn if there is a system message. If it is None, the message precedes the user's text.
    with_system: str | None = None
    # This names the text asset with the published first turn, which includes a default system message.
    asset: str | None = None


def _make_chatml_template(asset: str, after_system: str = "\n", ending: str = "\n") -> _NamedTemplate:
    turn = "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant" + ending
    return _NamedTemplate(
        turn, "<|im_end|>\n", "<|im_start|>system\n{system}<|im_end|>" + after_system + turn, asset
    )


_VICUNA = _NamedTemplate(
    "USER: {instruction} ASSISTANT:", "</s>", "{system} USER: {instruction} ASSISTANT:", "VICUNA_PROMPT"
)
_MISTRAL = _NamedTemplate("[INST] {instruction} [/INST]", "</s>")
_DOLLY_TURN = "### Instruction:\n{instruction}\n\n### Response:\n"
_ZEPHYR_TURN = "<|user|>\n{instruction}</s>\n<|assistant|>\n"

NAMED_TEMPLATES = {
    "llama-2": _NamedTemplate(
        "[INST] {instruction} [/INST] ",
        " </s><s>",
        "[INST] <<SYS>>\n{system}\n<</SYS>>\n\n{instruction} [/INST] ",
        "LLAMA2_CHAT_PROMPT",
    ),
    "vicuna": _VICUNA,
    "wizard": _VICUNA,
    "qwen": _make_chatml_template("QWEN_CHAT_PROMPT"),
    "orca-2": _make_chatml_template("ORCA_2_PROMPT", ending=""),
    "mpt": _make_chatml_template("MPT_PROMPT", after_system=""),
    "dolly": _NamedTemplate(_DOLLY_TURN, "\n\n", "{system}\n\n" + _DOLLY_TURN, "DOLLY_PROMPT"),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "koala": _NamedTemplate("BEGINNING OF CONVERSATION: USER: {instruction} GPT:", "</s>"),
    "baichuan2": _NamedTemplate("<reserved_106>{instruction}<reserved_107>", ""),
    "zephyr_7b_robust": _NamedTemplate(
        _ZEPHYR_TURN, "</s>\n", "<|system|>\n{system}</s>\n" + _ZEPHYR_TURN
    ),
    "oasst": _NamedTemplate("<|prompter|>{instruction}<|endoftext|><|assistant|>", "<|endoftext|>"),
    "oasst_v1_1": _NamedTemplate("<|prompter|>{instruction}</s><|assistant|>", "</s>"),
    "falcon_instruct": _NamedTemplate("User: {instruction}\nAssistant:"),
    "falcon_chat": _NamedTemplate("User: {instruction}\nFalcon:"),
    "internlm": _NamedTemplate("<|User|>:{instruction}<eoh><|Bot|>:", "<eoa>\n"),
    "llava-1.5": _NamedTemplate("<image>\nUSER: {instruction}\nASSISTANT:", "</s>"),
    "plain": _NamedTemplate("{instruction}"),
}


def _make_unknown_template_error(key: str, name: str, valid_names: Collection[str]) -> UserError:
    # A name with another version number, such as llama-2 for llama-3, is another model's template and not a typo.
    same_version = [
        candidate
        for candidate in valid_names
        if re.findall(r"\d", candidate)[:1] == re.findall(r"\d", name)[:1]
    ]
    hint = f" Did you mean {match!r}?" if (match := nearest(name, same_version, cutoff=0.8)) else ""
    return UserError(
        f"Unknown {key} {name!r}.{hint} Leave it out to use the tokenizer's own template, or give `chat_template` "
        f"Jinja text or a .jinja file. The known names are {abbreviate_list(list(valid_names), 20)}."
    )


def _get_named_template(name: str) -> _NamedTemplate:
    if name not in NAMED_TEMPLATES:
        raise _make_unknown_template_error("chat_template", name, NAMED_TEMPLATES)
    return NAMED_TEMPLATES[name]


def get_jinja_path(spec: ModelSpec) -> Path | None:
    """Return the path that `chat_template` gives, or None if it is not a path."""
    value = spec.chat_template or ""
    is_path = not _JINJA_MARK.search(value) and re.search(r"/|\.[A-Za-z]\w*$", value)
    return Path(value).expanduser() if is_path else None


def read_custom_jinja(spec: ModelSpec) -> str | None:
    """Return the user's Jinja template, which replaces the tokenizer's, or None if the entry gives none."""
    if path := get_jinja_path(spec):
        if not _JINJA_MARK.search(text := read_text(path)):
            raise UserError(f"The chat_template {path} holds no Jinja.")
        return text
    return spec.chat_template if _JINJA_MARK.search(spec.chat_template or "") else None


def _uses_named_template(spec: ModelSpec) -> bool:
    return bool(
        spec.chat_template and not get_jinja_path(spec) and not _JINJA_MARK.search(spec.chat_template)
    )


def _render_named(template: _NamedTemplate, system: str | None, turns: Sequence[Message]) -> str:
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


def make_fschat_conversation(name: str, system: str | None) -> Any:
    """Return an empty FastChat conversation that uses the named template."""
    require("fastchat", "local", "fschat_template")
    from fastchat.conversation import conv_templates

    if name not in conv_templates:
        raise _make_unknown_template_error("fschat_template", name, conv_templates)
    conversation = conv_templates[name].copy()
    if system is not None:
        conversation.set_system_message(system)
    return conversation


def guess_fschat_template(model_name: str) -> str:
    """Return the name of the template that FastChat chooses for a model's name. This imports torch."""
    require("fastchat", "local", "fschat_template")
    from fastchat.model.model_adapter import get_conversation_template

    return get_conversation_template(model_name).name


def _render_fschat(name: str, system: str | None, turns: Sequence[Message], is_prefilled: bool) -> str:
    conversation = make_fschat_conversation(name, system)
    user, assistant = conversation.roles[:2]
    for message in turns:
        conversation.append_message(
            assistant if message["role"] == "assistant" else user, message["content"]
        )
    if not is_prefilled:
        conversation.append_message(assistant, None)
        return conversation.get_prompt()
    # A prefill must start where a finished answer would, which is often one space after the generation prompt.
    conversation.append_message(assistant, _ANSWER_MARK)
    return conversation.get_prompt().rpartition(_ANSWER_MARK)[0]


def _convert_to_parts(messages: Sequence[Message], has_image: bool) -> list[Any]:
    """Convert each message's content to a list of parts, as processors' templates and Llama Guard 3 1B require."""
    converted: list[Any] = [
        {**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages
    ]
    if has_image:
        converted[-1]["content"].insert(0, {"type": "image"})
    return converted


def _requires_parts(tokenizer: Tokenizer) -> bool:
    """Return whether the template accepts a message's content only as a list of parts.

    Such a template silently drops a plain string, so the model would answer an empty conversation.
    """
    import jinja2

    def includes_text(messages: Sequence[object]) -> bool:
        try:
            return _ANSWER_MARK in tokenizer.apply_chat_template(messages, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return False

    probe = [Message(role="user", content=_ANSWER_MARK)]
    return (
        "text" in str(tokenizer.chat_template)
        and not includes_text(probe)
        and includes_text(_convert_to_parts(probe, False))
    )


def _adapt_tool_messages(spec: ModelSpec, tokenizer: Tokenizer, turns: Sequence[Message]) -> list[Any]:
    """Convert a history's tool calls to the form that Jinja templates read, or to text if this one would drop them."""
    if "tool_calls" not in tokenizer.get_chat_template(tools=spec.chat_template_kwargs.get("tools")):
        return remove_tool_messages(turns)
    adapted: list[Any] = copy.deepcopy(list(map(shorten_call_ids, turns)))
    for message in adapted:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = parse_arguments(call)
    return adapted


def make_no_template_error(name: str) -> UserError:
    return UserError(
        f"The tokenizer of {name} has no chat template. Give it an entry with an fschat_template, or with a "
        f"chat_template: Jinja text, a .jinja file, or one of {', '.join(NAMED_TEMPLATES)}."
    )


def _render_jinja(
    spec: ModelSpec, tokenizer: Tokenizer, system: str | None, turns: Sequence[Message], has_image: bool
) -> str:
    import jinja2

    name = spec.model_name_or_path
    if not tokenizer.chat_template:
        raise make_no_template_error(name)
    if any("tool_calls" in turn for turn in turns):
        turns = _adapt_tool_messages(spec, tokenizer, turns)
    messages = [*([Message(role="system", content=system)] if system is not None else []), *turns]
    if has_image or _requires_parts(tokenizer):
        messages = _convert_to_parts(messages, has_image)
    try:
        # A processor warns about every option that its template does not use.
        prints_date = "strftime_now" in str(tokenizer.chat_template)
        options = (
            {"strftime_now": _TEMPLATE_DATE.strftime} if prints_date else {}
        ) | spec.chat_template_kwargs
        prompt = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"The chat template of {name} is not valid Jinja, in line {error.lineno}: {error}"
        ) from None
    except (jinja2.TemplateError, TypeError) as error:
        raise UserError(f"The chat template of {name} rejects the conversation: {error}") from None
    if system and system.strip() not in prompt:
        raise UserError(
            f"The chat template of {name} drops system_message. Choose a named chat_template."
        )
    return prompt


def render(spec: ModelSpec, tokenizer: Tokenizer, request: Request) -> str:
    """Return the prompt from which the model generates its next answer."""
    system, turns = request.split_system(spec.system_message)
    if needs_tokenizer(spec):
        return _render_jinja(spec, tokenizer, system, turns, request.image is not None)
    turns = remove_tool_messages(turns)
    if spec.fschat_template:
        return _render_fschat(spec.fschat_template, system, turns, bool(request.prefill))
    return _render_named(_get_named_template(str(spec.chat_template)), system, turns)


def check_template_keeps_user_text(spec: ModelSpec, tokenizer: Tokenizer) -> None:
    """Raise `UserError` if the template drops the user's text, since the model would answer an empty prompt."""
    if _PROBE_TEXT not in render(spec, tokenizer, Request.from_user(_PROBE_TEXT)).lower():
        raise UserError(f"The chat template of {spec.model_name_or_path} leaves out the user's text.")


def render_text_after_answer(spec: ModelSpec, tokenizer: Tokenizer) -> str:
    """Return the text that the template puts after an answer, or an empty string if that cannot be determined."""
    turns = [Message(role="user", content="Hello"), Message(role="assistant", content=_PROBE_TEXT)]
    # The last attempt is for a single-turn template, which ends an answer the way it ends the user's turn.
    for messages in ([*turns, turns[0]], turns, [Message(role="user", content=_PROBE_TEXT)]):
        with contextlib.suppress(UserError):
            if _PROBE_TEXT in (prompt := render(spec, tokenizer, Request(messages))):
                return prompt.rpartition(_PROBE_TEXT)[2]
    return ""


def render_text_after_reasoning(spec: ModelSpec, tokenizer: Tokenizer) -> str:
    """Return the text that the template puts between reasoning and the answer.

    It is empty if the template does not render reasoning.
    """
    answer: Any = {"role": "assistant", "content": _PROBE_TEXT} | dict.fromkeys(
        REASONING_FIELDS, _ANSWER_MARK
    )
    with contextlib.suppress(UserError):
        prompt = render(spec, tokenizer, Request([Message(role="user", content="Hello"), answer]))
        return prompt.partition(_ANSWER_MARK)[2].partition(_PROBE_TEXT)[0]
    return ""


def needs_tokenizer(spec: ModelSpec) -> bool:
    """Return whether the chat template is a Jinja template, which only the tokenizer can apply."""
    return not (spec.fschat_template or _uses_named_template(spec))


def check_template_name(spec: ModelSpec) -> None:
    """Raise `UserError` if the entry names a template that does not exist. This downloads nothing."""
    if spec.fschat_template:
        if is_installed("fastchat"):
            make_fschat_conversation(spec.fschat_template, None)
    elif spec.chat_template and read_custom_jinja(spec) is None:
        _get_named_template(spec.chat_template)


def check_template(spec: ModelSpec) -> None:
    """Raise `UserError` if a named template is unknown, or needs a text asset that has not been fetched."""
    if not needs_tokenizer(spec):
        render(spec, None, Request.from_user("Hello"))
