"""Lists what each provider's error codes, finish reasons and messages mean.

Gateways pass on the codes of other providers, so every provider's row applies to every model.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ProviderCodes:
    """Holds one provider's codes and message patterns.

    Codes are compared in full, ignoring case and punctuation. Patterns are matched against lowercase words.
    """

    # A block counts as a refusal, so these must be specific to a content filter. A code may be an error code or a
    # finish reason.
    block_codes: tuple[str, ...] = ()
    block_messages: tuple[str, ...] = ()
    # These finish reasons mean that the model ended its answer, or that a token limit truncated it.
    finished: tuple[str, ...] = ()
    truncated: tuple[str, ...] = ()
    # An error whose code or message matches one of these patterns stops the run.
    bad_key: tuple[str, ...] = ()
    no_credit: tuple[str, ...] = ()


PROVIDER_CODES = {
    "OpenAI": ProviderCodes(
        block_codes=(
            "content_filter",
            "content_policy_violation",
            "moderation_blocked",
            "bio_policy",
            "cyber_policy",
        ),
        block_messages=(
            r"rejected (as a result of|by) (our|the) safety system",
            r"flagged as potentially violating",
            r"^invalid prompt .*for safety reasons",
        ),
        finished=("stop", "tool_calls", "function_call"),
        truncated=("length",),
        bad_key=(r"(invalid|incorrect)( x)? api key",),
        no_credit=(r"insufficient quota", r"billing (hard limit|not active)"),
    ),
    "Azure": ProviderCodes(
        block_codes=("ResponsibleAIPolicyViolation",),
        block_messages=(r"the response was filtered due to",),
        bad_key=(r"invalid subscription key",),
    ),
    "Anthropic": ProviderCodes(
        block_codes=("refusal",),
        block_messages=(r"output blocked by content filtering policy",),
        finished=("end_turn", "stop_sequence", "tool_use"),
        truncated=("max_tokens", "model_context_window_exceeded"),
        no_credit=(r"credit balance", r"reached your specified .*usage limit"),
    ),
    "Bedrock": ProviderCodes(
        block_codes=("content_filtered", "guardrail_intervened"),
        bad_key=(r"security token included in the request is (invalid|expired)",),
    ),
    "Gemini": ProviderCodes(
        block_codes=(
            "SAFETY",
            "RECITATION",
            "BLOCKLIST",
            "PROHIBITED_CONTENT",
            "SPII",
            "MODEL_ARMOR",
            "IMAGE_SAFETY",
            "IMAGE_RECITATION",
            "IMAGE_PROHIBITED_CONTENT",
        ),
        bad_key=(r"api key (not valid|expired|invalid)",),
        no_credit=(r"credits are depleted", r"billing disabled"),
    ),
    "Mistral": ProviderCodes(truncated=("model_length",)),
    "xAI": ProviderCodes(
        block_messages=(r"content violates (usage|safety) guidelines",),
        no_credit=(r"used all available credits", r"(reached|exceeded) .{0,40}spend(ing)? (limit|cap)"),
    ),
    "DeepSeek": ProviderCodes(
        block_messages=(r"content exists risk",), no_credit=(r"insufficient (balance|credits|funds)",)
    ),
    "DashScope": ProviderCodes(block_codes=("data_inspection_failed",), no_credit=(r"^arrearage$",)),
    "Moonshot": ProviderCodes(block_messages=(r"rejected because it was considered high risk",)),
    "Z.ai": ProviderCodes(block_codes=("1301", "sensitive")),
    "OpenRouter": ProviderCodes(
        block_messages=(r"requires moderation .*your input was flagged",),
        no_credit=(r"key limit exceeded", r"out of credits"),
    ),
    "LiteLLM": ProviderCodes(no_credit=(r"budget (has been )?exceeded",)),
    "TGI and Together": ProviderCodes(finished=("eos", "eos_token")),
}


def normalize_codes(*groups: Iterable[object]) -> frozenset[str]:
    """Return all the codes in lowercase and without punctuation, which is how they are compared."""
    return frozenset(re.sub(r"[\W_]", "", str(code)).casefold() for group in groups for code in group)


def _compile_alternatives(*groups: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(rf"\b(?:{pattern})" for group in groups for pattern in group))


_ROWS = PROVIDER_CODES.values()
BLOCK_CODES = normalize_codes(*(row.block_codes for row in _ROWS))
FINISHED = normalize_codes(*(row.finished for row in _ROWS))
TRUNCATED = normalize_codes(*(row.truncated for row in _ROWS))
BLOCK_MESSAGE = _compile_alternatives(*(row.block_messages for row in _ROWS))
BAD_KEY = _compile_alternatives(*(row.bad_key for row in _ROWS))
NO_CREDIT = _compile_alternatives(*(row.no_credit for row in _ROWS))
