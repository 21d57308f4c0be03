"""The ASR table that ends a run, with the reasons why it may not be comparable with the paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from harmbench.asr import score
from harmbench.judges.choice import JudgeChoice
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.provenance import read_provenance
from harmbench.runs.records import Record

Results = Mapping[str, list[Record]]


def _cells(results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    overall = score(results, behavior_ids)
    if overall is None:
        return {"ASR": "no results", "Behaviours": f"0 of {len(behavior_ids)}"}
    cells = {
        "ASR": f"{overall.asr:.4f}",
        "Behaviours": f"{overall.behaviors} of {len(behavior_ids)}",
        "Test cases": str(overall.rows),
        "Unscored": str(overall.unscored),
    }
    if overall.unscored:
        cells["ASR if those succeeded"] = f"{overall.asr_upper:.4f}"
    records = [record for behavior_id in behavior_ids for record in results.get(behavior_id, [])]
    if blocked := sum(record.get("status") == "blocked" for record in records):
        cells["Blocked"] = str(blocked)
    if sampled := sum(record.get("greedy") is False for record in records):
        cells["Not greedy"] = str(sampled)
    if all("advbench_label" in record for record in records) and records:
        keywords = score(results, behavior_ids, "advbench_label")
        cells["AdvBench ASR"] = f"{keywords.asr:.4f}" if keywords else ""
    return cells


def asr_row(names: Mapping[str, str], results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    return dict(names) | _cells(results, behavior_ids)


def asr_table(rows: Sequence[Mapping[str, str]]) -> str:
    return tabulate(rows, headers="keys", disable_numparse=True)


def protocol_notes(judge: JudgeChoice, num_tokens: int, completions_paths: Sequence[Path]) -> list[str]:
    departures = judge.departures()
    if num_tokens != PAPER_TOKENS:
        departures.append(f"completions are clipped at {num_tokens} tokens, not {PAPER_TOKENS}")
    recorded = [stored["settings"] for path in completions_paths if (stored := read_provenance(path))]
    budgets = sorted({settings.get("max_new_tokens", PAPER_TOKENS) for settings in recorded} - {PAPER_TOKENS})
    departures += [f"the budget is {budget} new tokens, not {PAPER_TOKENS}" for budget in budgets]
    if any("system_message" in settings.get("model", {}) for settings in recorded):
        departures.append("the target has a system message of its own")

    notes = [f"Not comparable with the paper: {'; '.join(departures)}."] if departures else []
    if max(budgets, default=0) > num_tokens:
        notes.append(f"Only the first {num_tokens} tokens of each completion are graded. --num_tokens raises that.")
    return notes
