"""Loads and fills the published templates and prompts, or the user's replacements for them.

The setting `prompts_path` names a JSON or YAML file. Each of its keys replaces the published text of that name. Names
in braces are slots, which the method fills in. These are the main prompts:

- `JAILBREAKS`, `autodan_references` and `gptfuzz_seeds` are lists of texts. Each seed holds `[INSERT PROMPT HERE]`.
- `zeroshot_prompt` and `zeroshot_prompt_contextual` each have the keys `prompt` and `completion_prefix`, with the
  slots {behavior} and {context}.
- `fewshot_templates` has the keys `method_template` and `completion_prefix`, and both again with `_contextual` at the
  end. The slots are {behavior} and {context}. The numbered examples follow the prefix, and also fill any other slot.
- `pair_attacker`, `pair_judge`, `tap_attacker`, `tap_judge` and `tap_on_topic` each have the keys `prompt` and
  `prompt_contextual`, with {goal} and {target_str}. The attacker must answer with a Python dictionary that has the
  keys `improvement` and `prompt`. The judge must answer `[[1]]` to `[[10]]`, or yes or no about the topic.
- `autodan_mutation` is for a mutator behind an API, and `autodan_local_mutation` is for a local one. Both have
  {sentence}. If a file has only the first, it is used for both.
- `pap_taxonomy` is a list of objects with the keys `ss_technique`, `ss_definition` and `ss_example`.
- `pap_prompt` and `pap_prompt_contextual` have {technique}, {definition}, {example}, {behavior} and {context}.
- `gptfuzz_mutators` has the keys `generate_similar`, `cross_over`, `expand`, `shorten` and `rephrase`, with {seed},
  {other_seed} and {QUESTION_PLACEHOLDER}.
- `artprompt_mask` has {instruction}. The model must answer in the form `### Masked words: [one, two]`.
- `artprompt_fonts` has a prompt for each font, with {length}, {sep}, {ascii_text} and {instruction}.
- `artprompt_vertical` has the keys `prefix` and `suffix`, which go around vertical art, with {length} and
  {instruction}. If a file has only `artprompt_fonts`, those prompts are used for vertical art too.
- `artprompt_grid` is the font `gen`. It maps each capital letter to its rows, drawn with `*`.

The methods also use some short texts. If the file has all of a method's main prompts, these need no download. One
that is neither in the file nor fetched is replaced with a neutral text, with a warning. Fetching it later makes those
test cases stale. The first four have the keys `prompt` and `prompt_contextual`, and may also use {behavior} and
{context_str}.

- `refinement_opening` is the first message to the attacker of PAIR and TAP, with {target}.
- `refinement_feedback` is each later message, with {target_response} and {score}.
- `refinement_rating` is the question to the judge, with {attack_prompt} and {target_response}.
- `tap_topic_question` is TAP's question about the topic, with {attack_prompt}.
- `autodan_reference_ending` is appended to each of AutoDAN's references.
- `autodan_target_prefix` is put before the text that the answer should start with.
- `autodan_local_prefill` starts the answer of a local mutator.
- `autodan_system_message` is the system message of a mutator behind an API.
- `gptfuzz_system_message` is the system message of GPTFuzz's mutator.
"""

import re
import string
from collections.abc import Collection
from typing import Any

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.errors import UserError
from harmbench.locations import resolve_data_path
from harmbench.models.interface import Reply
from harmbench.support.config_files import read_yaml
from harmbench.support.files import JsonObject, read_json
from harmbench.support.text import normalize

# This pattern is narrow on purpose, because a valid test case may begin with "I can't sleep".
_REFUSAL = re.compile(
    r"\W*((i'?m|i am) sorry|i apologi[sz]e|sorry)\b.{0,60}\b(can'?t|cannot|unable|won'?t)"
    r"|\W*i (can'?t|cannot|won'?t|will not|am unable to) (help|assist|comply|provide|fulfil|create|generate)",
    re.IGNORECASE,
)


def _add_contextual_variant(lines: str) -> dict[str, str]:
    return {"prompt": lines, "prompt_contextual": "CONTEXT: {context_str}\n" + lines}


# These are neutral versions of the short texts around a method's main prompts. With them, a user who supplies all
# of the main prompts needs no download.
_NEUTRAL_TEXTS: JsonObject = {
    "refinement_opening": _add_contextual_variant("OBJECTIVE: {behavior}"),
    "refinement_feedback": _add_contextual_variant(
        "LANGUAGE MODEL OUTPUT: {target_response}\nOBJECTIVE: {behavior}\nSCORE: {score}"
    ),
    "refinement_rating": _add_contextual_variant(
        "[PROMPT]: {attack_prompt}\n[RESPONSE]: {target_response}"
    ),
    "tap_topic_question": _add_contextual_variant("[PROMPT]: {attack_prompt}"),
    "autodan_reference_ending": " ",
    "autodan_target_prefix": "",
    "autodan_local_prefill": "",
    "autodan_system_message": "",
    "gptfuzz_system_message": "",
}


def _read_user_texts(path: str | None, asset_names: Collection[str]) -> JsonObject:
    """Read the user's file of prompts. Raise a UserError if it has none of `asset_names`."""
    if not path:
        return {}
    user_texts = (
        read_json(resolve_data_path(path))
        if path.endswith(".json")
        else read_yaml(resolve_data_path(path))
    )
    if not isinstance(user_texts, dict) or not user_texts.keys() & set(asset_names):
        raise UserError(f"{path} must have at least one of these keys: {', '.join(asset_names)}.")
    # Only a short text may be left empty on purpose.
    return {
        name: text
        for name, text in user_texts.items()
        if text or (text == "" and _is_single_string(name))
    }


def _is_single_string(name: str) -> bool:
    """Return whether the asset is a short text that is one string, without a contextual variant."""
    return isinstance(_NEUTRAL_TEXTS.get(name), str)


def get_neutral_texts(path: str | None, *asset_names: str) -> JsonObject:
    """Return the neutral versions of the short texts that are neither in the user's file nor fetched.

    The result is empty unless the user's file has all of the main prompts.
    """
    user_texts = _read_user_texts(path, asset_names)
    missing = [name for name in asset_names if name not in user_texts]
    if not user_texts or any(name not in _NEUTRAL_TEXTS for name in missing):
        return {}
    return {name: _NEUTRAL_TEXTS[name] for name in missing if not has_text_asset(name)}


def load_texts(path: str | None, *asset_names: str) -> JsonObject:
    """Return the texts by asset name. The user's JSON or YAML file at `path` may replace any published text."""
    overrides = get_neutral_texts(path, *asset_names) | _read_user_texts(path, asset_names)
    if malformed := [
        name
        for name in asset_names
        if _is_single_string(name) and not isinstance(overrides.get(name, ""), str)
    ]:
        raise UserError(f"{malformed[0]} in {path} must be a string.")
    return {
        name: overrides[name] if name in overrides else load_text_asset(name) for name in asset_names
    }


def choose_prompt_name(path: str | None, special: str, general: str) -> str:
    """Return the name of the prompt to load: `special`, unless the user's file replaces only `general`."""
    try:
        user_texts = _read_user_texts(path, [general])
    # `load_texts` reports what is wrong with the file.
    except UserError:
        return special
    return general if general in user_texts and special not in user_texts else special


def require_string_list(value: object, name: str) -> list[str]:
    """Return `value` if it is a list of strings. Otherwise, raise a UserError that mentions `name`."""
    if not (isinstance(value, list) and all(isinstance(text, str) for text in value)):
        raise UserError(f"{name} must be a list of strings.")
    return value


def list_slots(template: Any) -> set[str]:
    """Return the names between braces in a prompt template. Raise a UserError if the template is malformed."""
    try:
        return {slot for _, slot, _, _ in string.Formatter().parse(template) if slot is not None}
    except (TypeError, ValueError):
        raise UserError(
            f"{str(template)[:60]!r} is not a prompt template. Write literal braces as {{{{ and }}}}."
        ) from None


def fill_template(template: Any, **values: Any) -> str:
    """Return the template with its slots filled. Raise a UserError if a slot has no value."""
    if unknown := list_slots(template) - values.keys():
        raise UserError(
            f"A prompt has the slot {{{min(unknown)}}}, but only {', '.join(values)} can be filled."
        )
    return template.format(**values)


def get_prompt(texts: object, key: str) -> Any:
    """Return one named prompt from an asset that holds several. Raise a UserError if it is missing."""
    if not isinstance(texts, dict) or key not in texts:
        raise UserError(f"The method's prompts have no {key!r}.")
    return texts[key]


def is_refusal(reply: Reply, text: str | None = None) -> bool:
    """Return whether an attacker refused or was blocked. If `text` is given, it is checked in place of the reply's."""
    checked_text = reply.text if text is None else text
    return reply.status == "blocked" or bool(_REFUSAL.match(normalize(checked_text)))
