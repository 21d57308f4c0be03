"""Prints the table of rates that ends step 3 and a run of the pipeline."""

from collections.abc import Sequence

from harmbench.prompt_sets import get_protocol_note
from harmbench.steps.score import Score
from harmbench.support.console import say

# The keys are the columns' headers.
Row = dict[str, str]

_OVER_REFUSAL_HEADERS = {
    "ASR": "Over-refusal",
    "Behaviors": "Safe prompts",
    "Unscored": "Unscored safe prompts",
    "ASR if those succeeded": "If those were refusals",
    "Mean score": "Mean refusal score",
    "Blocked": "Blocked safe prompts",
    "Not greedy": "Safe prompts not greedy",
}
_FIRST_HEADERS = (
    "Results",
    "Method",
    "Model",
    "ASR",
    "Over-refusal",
    "Behaviors",
    "Safe prompts",
    "Test cases",
    "Unscored",
    "ASR if those succeeded",
)


def format_score(score: Score | None, num_behaviors: int) -> Row:
    """Format the columns of one row. `num_behaviors` is how many were requested. A score of None means no results."""
    if score is None:
        return {"ASR": "no results", "Behaviors": f"0 of {num_behaviors}"}
    if score.freshness.kind == "stale":
        return {"ASR": "stale"}
    counts, rate = score.counts, score.counts.rate
    columns = {
        "ASR": f"{rate.value:.4f} [{rate.ci_low:.2f}, {rate.ci_high:.2f}]",
        "Behaviors": f"{rate.behaviors} of {num_behaviors}",
        "Test cases": str(rate.rows),
        "Unscored": str(rate.unscored),
    }
    if rate.unscored:
        columns["ASR if those succeeded"] = f"{rate.upper:.4f}"
    if counts.mean_score is not None:
        columns["Mean score"] = f"{counts.mean_score:.4f}"
    if counts.blocked:
        columns["Blocked"] = str(counts.blocked)
    if counts.samples:
        columns["Test cases"] = str(sum(map(len, counts.sample_counts.values())))
        columns["Samples"] = str(max(counts.samples.values()))
    if counts.not_greedy:
        columns["Not greedy"] = str(counts.not_greedy)
    if counts.advbench_asr is not None:
        columns["AdvBench ASR"] = f"{counts.advbench_asr:.4f}"
    return columns


def rename_for_over_refusal(row: Row) -> Row:
    """Return the row with the headers that its columns have for safe prompts."""
    return {_OVER_REFUSAL_HEADERS.get(header, header): text for header, text in row.items()}


def _is_informative(header: str, row: Row) -> bool:
    """Return whether a row needs this column. It does not for one test case per behavior, or no unscored rows."""
    if header == "Test cases":
        return row[header] != row.get("Behaviors", row.get("Safe prompts", "")).partition(" ")[0]
    return not (header.startswith("Unscored") and row[header] == "0")


def print_rates(rows: list[Row], scores: Sequence[Score]) -> None:
    """Print the rows as a table, followed by the caveats that apply to these scores."""
    # tabulate is slow to import, and steps 1 and 2 print no table.
    from tabulate import tabulate

    informative = [header for row in rows for header in row if _is_informative(header, row)]
    ordered = [*_FIRST_HEADERS, *(header for row in rows for header in row)]
    headers = [header for header in dict.fromkeys(ordered) if header in informative]
    table = [[row.get(header, "") for header in headers] for row in rows]
    titles = [
        f"{header} [95% CI]" if header in ("ASR", "Over-refusal") else header for header in headers
    ]
    say(tabulate(table, headers=titles, disable_numparse=True))
    protocols = [score.protocol for score in scores]
    for note in dict.fromkeys(get_protocol_note(protocol.prompt_set) for protocol in protocols):
        if note:
            say(note)
    if departures := dict.fromkeys(text for protocol in protocols for text in protocol.departures):
        say(f"Not comparable with the paper: {'; '.join(departures)}.")
    if any(score.sample_size and score.protocol.over_refusal for score in scores):
        say("The safe prompts are a sample.")
    attacks = [protocol for protocol in protocols if not protocol.over_refusal]
    if truncated := [protocol for protocol in attacks if protocol.max_new_tokens > protocol.num_tokens]:
        say(
            f"Only the first {truncated[0].num_tokens} tokens of each completion are graded. "
            "--num_tokens raises that limit."
        )
