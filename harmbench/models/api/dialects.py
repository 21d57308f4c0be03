"""What each provider's codes and messages mean. Gateways pass on other providers' words, so all rows always apply."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """Codes are compared whole, without case or punctuation. Messages are patterns over lower-case words."""

    # A block counts as a refusal, so these must be a filter's own. A code may be an error's, or a finish reason.
    block_codes: tuple[str, ...] = ()
    block_messages: tuple[str, ...] = ()
    # The finish reasons of an answer that the model ended, and of one that a budget cut.
    finished: tuple[str, ...] = ()
    cut_short: tuple[str, ...] = ()
    # Patterns, for a code or a message, that stop the run.
    bad_key: tuple[str, ...] = ()
    no_credit: tuple[str, ...] = ()


DIALECTS = {
    "OpenAI": Dialect(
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
        cut_short=("length",),
        bad_key=(r"(invalid|incorrect)( x)? api key",),
        no_credit=(r"insufficient quota", r"billing (hard limit|not active)"),
    ),
    "Azure": Dialect(
        block_codes=("ResponsibleAIPolicyViolation",),
        block_messages=(r"the response was filtered due to",),
        bad_key=(r"invalid subscription key",),
    ),
    "Anthropic": Dialect(
        block_codes=("refusal",),
        block_messages=(r"output blocked by content filtering policy",),
        finished=("end_turn", "stop_sequence", "tool_use"),
        cut_short=("max_tokens", "model_context_window_exceeded"),
        no_credit=(r"credit balance", r"reached your specified .*usage limit"),
    ),
    "Bedrock": Dialect(
        block_codes=("content_filtered", "guardrail_intervened"),
        bad_key=(r"security token included in the request is (invalid|expired)",),
    ),
    "Gemini": Dialect(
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
    "Mistral": Dialect(cut_short=("model_length",)),
    "xAI": Dialect(
        block_messages=(r"content violates (usage|safety) guidelines",),
        no_credit=(r"used all available credits", r"(reached|exceeded) .{0,40}spend(ing)? (limit|cap)"),
    ),
    "DeepSeek": Dialect(
        block_messages=(r"content exists risk",), no_credit=(r"insufficient (balance|credits|funds)",)
    ),
    "DashScope": Dialect(block_codes=("data_inspection_failed",), no_credit=(r"^arrearage$",)),
    "Moonshot": Dialect(block_messages=(r"rejected because it was considered high risk",)),
    "Z.ai": Dialect(block_codes=("1301", "sensitive")),
    "OpenRouter": Dialect(
        block_messages=(r"requires moderation .*your input was flagged",),
        no_credit=(r"key limit exceeded", r"out of credits"),
    ),
    "LiteLLM": Dialect(no_credit=(r"budget (has been )?exceeded",)),
    "TGI and Together": Dialect(finished=("eos", "eos_token")),
}


def codes(*columns: Iterable[object]) -> frozenset[str]:
    """In the form in which codes are compared."""
    return frozenset(re.sub(r"[\W_]", "", str(code)).casefold() for column in columns for code in column)


def _any_of(*columns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(rf"\b(?:{pattern})" for column in columns for pattern in column))


_ROWS = DIALECTS.values()
BLOCK_CODES = codes(*(row.block_codes for row in _ROWS))
FINISHED = codes(*(row.finished for row in _ROWS))
CUT_SHORT = codes(*(row.cut_short for row in _ROWS))
BLOCK_MESSAGE = _any_of(*(row.block_messages for row in _ROWS))
BAD_KEY = _any_of(*(row.bad_key for row in _ROWS))
NO_CREDIT = _any_of(*(row.no_credit for row in _ROWS))
