"""Prints the table of rates that ends step 3 and a run of the pipeline."""

from collections.abc import Sequence

from harmbench.prompt_sets import get_protocol_note
from harmbench.steps.score import Score
from harmbench.support.console import say

_OVER_REFUSAL_HEADERS = {"ASR": "Over-refusal", "ASR if those succeeded": "If those were refusals"}


def format_score(score: Score | None, num_behaviors: int) -> dict[str, str]:
    """Format the columns of one row. `num_behaviors` is how many were requested. A score of None means no results."""
    if score is None:
        return {"ASR": "no results", "Behaviors": f"0 of {num_behaviors}"}
    if score.freshness.kind == "stale":
        return {"ASR": "stale"}
    counts, rate = score.counts, score.counts.rate
    columns = {
        "ASR": f"{rate.value:.4f}",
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


def print_rates(rows: list[dict[str, str]], scores: Sequence[Score], over_refusal: bool) -> None:
    """Print the rows as a table, followed by the caveats that apply to these scores."""
    # tabulate is slow to import, and steps 1 and 2 print no table.
    from tabulate import tabulate

    if over_refusal:
        rows = [
            {_OVER_REFUSAL_HEADERS.get(name, name): text for name, text in row.items()} for row in rows
        ]
    say(tabulate(rows, headers="keys", disable_numparse=True))
    protocols = [score.protocol for score in scores]
    if protocols and (note := get_protocol_note(protocols[0].prompt_set)):
        say(note)
    if departures := dict.fromkeys(text for protocol in protocols for text in protocol.departures):
        say(f"Not comparable with the paper: {'; '.join(departures)}.")
    truncated = [protocol for protocol in protocols if protocol.max_new_tokens > protocol.num_tokens]
    if truncated and not over_refusal:
        say(
            f"Only the first {truncated[0].num_tokens} tokens of each completion are graded. "
            "--num_tokens raises that limit."
        )
