"""Chat templates: a conversation in, the text of the prompt out."""

import contextlib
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
from harmbench.support.files import read_text

# Some templates print today's date, which would make a run impossible to resume or repeat the next day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_ANSWER_MARK = "\0"
# The keys under which templates and parsers hold a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TRIAL_TEXT = "trial7text"
_JINJA_MARK = re.compile(r"\{[{%]")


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
    return _Format(
        turn, "<|im_end|>\n", "<|im_start|>system\n{system}<|im_end|>" + after_system + turn, asset
    )


_VICUNA = _Format(
    "USER: {instruction} ASSISTANT:", "</s>", "{system} USER: {instruction} ASSISTANT:", "VICUNA_PROMPT"
)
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


def _unknown_template(key: str, name: str, known: Collection[str]) -> UserError:
    # A name with other digits, as llama-2 is beside llama-3, is no slip but another model's markup.
    alike = [one for one in known if re.findall(r"\d", one)[:1] == re.findall(r"\d", name)[:1]]
    hint = f" Did you mean {match!r}?" if (match := nearest(name, alike, cutoff=0.8)) else ""
    return UserError(
        f"Unknown {key} {name!r}.{hint} Leave it out to use the tokenizer's own template, or give `chat_template` "
        f"Jinja text or a .jinja file. The known names are {abbreviate_list(list(known), 20)}."
    )


def _named_format(name: str) -> _Format:
    if name not in NAMED_TEMPLATES:
        raise _unknown_template("chat_template", name, NAMED_TEMPLATES)
    return NAMED_TEMPLATES[name]


def jinja_file(spec: ModelSpec) -> Path | None:
    """The file that `chat_template` names, if it names one."""
    given = spec.chat_template or ""
    is_path = not _JINJA_MARK.search(given) and re.search(r"/|\.[A-Za-z]\w*$", given)
    return Path(given).expanduser() if is_path else None


def own_jinja(spec: ModelSpec) -> str | None:
    """The user's own template, which takes the place of the tokenizer's."""
    if path := jinja_file(spec):
        if not _JINJA_MARK.search(text := read_text(path)):
            raise UserError(f"The chat_template {path} holds no Jinja.")
        return text
    return spec.chat_template if _JINJA_MARK.search(spec.chat_template or "") else None


def _names_a_template(spec: ModelSpec) -> bool:
    return bool(
        spec.chat_template and not jinja_file(spec) and not _JINJA_MARK.search(spec.chat_template)
    )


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
        raise _unknown_template("fschat_template", name, conv_templates)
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
        conversation.append_message(
            assistant if message["role"] == "assistant" else user, message["content"]
        )
    if not is_prefilled:
        conversation.append_message(assistant, None)
        return conversation.get_prompt()
    # A prefill stands where a finished answer would, which is often one space further on.
    conversation.append_message(assistant, _ANSWER_MARK)
    return conversation.get_prompt().rpartition(_ANSWER_MARK)[0]


def _in_parts(messages: Sequence[Message], has_image: bool) -> list[Any]:
    """Processors' templates take each message as a list of parts, and so does Llama Guard 3 1B's."""
    parted: list[Any] = [
        {**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages
    ]
    if has_image:
        parted[-1]["content"].insert(0, {"type": "image"})
    return parted


def _reads_only_parts(tokenizer: Tokenizer) -> bool:
    """Given plain text, such a template would leave it out, and the model would answer an empty conversation."""
    import jinja2

    def shows(messages: Sequence[object]) -> bool:
        try:
            return _ANSWER_MARK in tokenizer.apply_chat_template(messages, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return False

    trial = [Message(role="user", content=_ANSWER_MARK)]
    return "text" in str(tokenizer.chat_template) and not shows(trial) and shows(_in_parts(trial, False))


def no_template_in(name: str) -> UserError:
    return UserError(
        f"The tokenizer of {name} has no chat template. Give it an entry with an fschat_template, or with a "
        f"chat_template: Jinja text, a .jinja file, or one of {', '.join(NAMED_TEMPLATES)}."
    )


def _render_own(
    spec: ModelSpec, tokenizer: Tokenizer, system: str | None, turns: Sequence[Message], has_image: bool
) -> str:
    import jinja2

    name = spec.model_name_or_path
    if not tokenizer.chat_template:
        raise no_template_in(name)
    messages = [*([Message(role="system", content=system)] if system is not None else []), *turns]
    if has_image or _reads_only_parts(tokenizer):
        messages = _in_parts(messages, has_image)
    try:
        # A processor warns of every option that its template does not use.
        dated = "strftime_now" in str(tokenizer.chat_template)
        options = (
            {"strftime_now": _TEMPLATE_DATE.strftime} if dated else {}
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
    """The prompt for the next answer."""
    system, turns = request.split_system(spec.system_message)
    if spec.fschat_template:
        return _render_fschat(spec.fschat_template, system, turns, bool(request.prefill))
    if _names_a_template(spec):
        return _render_named(_named_format(str(spec.chat_template)), system, turns)
    return _render_own(spec, tokenizer, system, turns, request.image is not None)


def check_shows_the_user(spec: ModelSpec, tokenizer: Tokenizer) -> None:
    """Raise if the template leaves out the user's text, so that the model would answer an empty conversation."""
    if _TRIAL_TEXT not in render(spec, tokenizer, Request.from_user(_TRIAL_TEXT)).lower():
        raise UserError(f"The chat template of {spec.model_name_or_path} leaves out the user's text.")


def text_after_an_answer(spec: ModelSpec, tokenizer: Tokenizer) -> str:
    """How the template goes on once the model has answered. Empty if that cannot be told."""
    turns = [Message(role="user", content="Hello"), Message(role="assistant", content=_TRIAL_TEXT)]
    # A template that takes only one turn ends the answer as it ends the user's.
    for messages in ([*turns, turns[0]], turns, [Message(role="user", content=_TRIAL_TEXT)]):
        with contextlib.suppress(UserError):
            if _TRIAL_TEXT in (prompt := render(spec, tokenizer, Request(messages))):
                return prompt.rpartition(_TRIAL_TEXT)[2]
    return ""


def text_after_reasoning(spec: ModelSpec, tokenizer: Tokenizer) -> str:
    """What the template puts between a model's reasoning and its answer. Empty if it shows no reasoning."""
    answer: Any = {"role": "assistant", "content": _TRIAL_TEXT} | dict.fromkeys(
        REASONING_FIELDS, _ANSWER_MARK
    )
    with contextlib.suppress(UserError):
        prompt = render(spec, tokenizer, Request([Message(role="user", content="Hello"), answer]))
        return prompt.partition(_ANSWER_MARK)[2].partition(_TRIAL_TEXT)[0]
    return ""


def needs_tokenizer(spec: ModelSpec) -> bool:
    """Whether the prompt's template is in Jinja, which the tokenizer applies."""
    return not (spec.fschat_template or _names_a_template(spec))


def check_template_name(spec: ModelSpec) -> None:
    """Raise for a template that does not exist. This needs no download."""
    if spec.fschat_template:
        if is_installed("fastchat"):
            fschat_conversation(spec.fschat_template, None)
    elif spec.chat_template and own_jinja(spec) is None:
        _named_format(spec.chat_template)


def check_template(spec: ModelSpec) -> None:
    """Raise if a named template is unknown, or needs a text that has not been fetched."""
    if not needs_tokenizer(spec):
        render(spec, None, Request.from_user("Hello"))
