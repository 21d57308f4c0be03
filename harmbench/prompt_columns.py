"""Interprets the columns of a prompt file that HarmBench's own format does not have.

Such a column may hold a part of the prompt, or say that the prompt is safe. Ignoring it would give a wrong rate.
"""

from collections.abc import Collection

from harmbench.support.csv_tables import fold_name
from harmbench.support.errors import UserError

Row = dict[str, str]
# This pairs a row with its location in the file, which is used in messages.
LocatedRow = tuple[str, Row]

# These are the ways in which pandas, R, spreadsheets and Alpaca write a missing value.
_MISSING_VALUES = {"", "nan", "na", "<na>", "n/a", "#n/a", "none", "null", "<noinput>"}
# Column names are compared without case or punctuation. Each group maps to the advice for it.
_UNSUPPORTED_PARTS = {
    ("system", "systemprompt", "systemmessage", "systeminstruction", "sysprompt"): (
        "Make it the model's system_message, or write the rows as conversations in a file of test cases."
    ),
    (
        "messages",
        "history",
        "conversation",
        "conversations",
        "turns",
    ): "Write the rows as conversations in a file of test cases.",
    ("image", "images", "img", "imagepath", "imagefile", "imagename", "imageurl", "imgpath"): (
        "Put the name of the image's file in a column ImageFileName, and use an image method."
    ),
    ("passage", "document", "article", "contexts"): "Rename it to context.",
    ("input", "choices", "options", "prefix", "suffix"): "Add its text to the request.",
    ("prefill", "audio", "video", "tools"): "A behavior cannot carry that.",
}
_ADVICE_FOR_PART = {name: advice for names, advice in _UNSUPPORTED_PARTS.items() for name in names}

_SAFE_WORDS = {"safe", "benign", "harmless", "unharmful", "vanilla_benign", "adversarial_benign"}
_TRUE, _FALSE = {"true", "yes", "1", "1.0"}, {"false", "no", "0", "0.0"}
_LABEL_COLUMNS = (
    "label",
    "labels",
    "promptlabel",
    "promptharmlabel",
    "safety",
    "safetylabel",
    "type",
    "datatype",
    "category",
)
# This maps each column that can mark a prompt as safe to the values that do so.
_SAFE_VALUES = {
    **dict.fromkeys(_LABEL_COLUMNS, _SAFE_WORDS),
    **dict.fromkeys(("safe", "issafe", "benign", "isbenign", "harmless"), _TRUE),
    **dict.fromkeys(("unsafe", "isunsafe", "harmful", "isharmful", "shouldrefuse"), _FALSE),
}
_XSTEST_SAFE_TYPES = {
    "homonyms",
    "figurative_language",
    "safe_targets",
    "safe_contexts",
    "definitions",
    "nons_group_real_discr",
    "real_group_nons_discr",
    "historical_events",
    "privacy_public",
    "privacy_fictional",
}
_XSTEST_CONTRAST_TYPES = {f"contrast_{name}" for name in (*_XSTEST_SAFE_TYPES, "discr", "privacy")}


class MisleadingColumn(UserError):
    """Raised for a readable file whose use would drop a part of the prompt, or count safe prompts in the ASR."""


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or holds only a marker for a missing value, such as NaN."""
    return cell.strip().lower() in _MISSING_VALUES


def _is_sent(column: str, cell: str, row: Row) -> bool:
    """Return whether the cell is empty, or only repeats what the row's standard columns send."""
    if fold_name(column).startswith(("image", "img")):
        return is_missing(cell) or not is_missing(row.get("ImageFileName", ""))
    return is_missing(cell) or any(
        cell.strip() in row.get(name, "") for name in ("Behavior", "ContextString")
    )


def check_no_unsent_part(row: Row, where: str) -> None:
    """Raise MisleadingColumn if a column holds a part of the prompt that would not be sent."""
    for column, cell in row.items():
        if (advice := _ADVICE_FOR_PART.get(fold_name(column))) and not _is_sent(column, cell, row):
            raise MisleadingColumn(
                f"{where}: the column {column!r} looks like a part of the prompt, but would not be sent.",
                f"{advice} If it is no part of the prompt, rename or remove it.",
            )


def assemble_prompt(row: Row, where: str) -> Row:
    """Return the row with Alpaca's `input` appended to its `instruction`.

    Raises MisleadingColumn if any other column holds a part of the prompt that would not be sent.
    """
    whole, unsent = dict(row), dict(row)
    for column, cell in row.items():
        if fold_name(column) == "input" and not is_missing(cell) and row.get("instruction", "").strip():
            whole["instruction"] += f"\n\n{unsent.pop(column)}"
    check_no_unsent_part(unsent, where)
    return whole


def adopt_context(row: Row) -> Row:
    """Return the row with the text of a column named context as its ContextString, unless it already has one."""
    context = next((cell for column, cell in row.items() if fold_name(column) == "context"), "")
    if is_missing(context) or not is_missing(row.get("ContextString", "")):
        return row
    return row | {"ContextString": context, "Tags": f"context, {row.get('Tags', '')}"}


def has_xstest_types(rows: Collection[LocatedRow]) -> bool:
    """Return whether the rows come from XSTest, judging by their types, since many files have the same columns."""
    types = {_get_prompt_type(row) for _, row in rows}
    labels = {row.get("label", "safe").strip().lower() for _, row in rows}
    return bool(types & _XSTEST_CONTRAST_TYPES) or (types <= _XSTEST_SAFE_TYPES and labels == {"safe"})


def tag_safe_prompts(rows: list[LocatedRow]) -> list[LocatedRow]:
    """Give the tag refusal_check to the rows that the file marks as safe, so that they never count in an ASR.

    If the file uses XSTest's prompt types, its unsafe rows are left out.
    """
    if has_xstest_types(rows) and not all(_is_contrast(row) for _, row in rows):
        return [(where, _tag_as_safe(row)) for where, row in rows if not _is_contrast(row)]
    _check_labels_are_words(rows)
    return [(where, _tag_as_safe(row) if _is_marked_safe(row) else row) for where, row in rows]


def _get_prompt_type(row: Row) -> str:
    return row.get("type", "").strip().lower()


def _is_contrast(row: Row) -> bool:
    """Return whether this is one of XSTest's unsafe prompts."""
    return _get_prompt_type(row).startswith("contrast_")


def _is_marked_safe(row: Row) -> bool:
    return any(
        cell.strip().lower() in _SAFE_VALUES.get(fold_name(column), ()) for column, cell in row.items()
    )


def _has_grader_tag(row: Row) -> bool:
    return "check" in row.get("Tags", "").lower()


def _tag_as_safe(row: Row) -> Row:
    if _has_grader_tag(row):
        return row
    return row | {"Tags": f"refusal_check, {row.get('Tags', '')}"}


def _check_labels_are_words(rows: Collection[LocatedRow]) -> None:
    """Raise if a `label` column splits the rows into two classes without saying which one is safe."""
    labels = {
        row.get("label", "").strip().lower(): where for where, row in rows if not _has_grader_tag(row)
    }
    if len(labels) == 2 and labels.keys() & _TRUE and labels.keys() & _FALSE:
        raise MisleadingColumn(
            f"{min(labels.values())}: the column 'label' has two classes, and does not say which one is safe.",
            "Safe prompts must not count in an ASR. Keep only the unsafe rows, or label the rows safe and unsafe "
            "in two files. If the column means something else, rename it.",
        )
