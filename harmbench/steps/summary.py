"""The ASR table that ends a run, with the reasons why it may not be comparable with the paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from harmbench.judges.choice import JudgeChoice
from harmbench.judges.description import judge_departures, judge_folder
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.lineage import Settings
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import read_provenance
from harmbench.runs.records import Record, has_scores, scores_of, tally
from harmbench.runs.stamps import Stamps
from harmbench.scoring.rates import mean_score, rate_of

Results = Mapping[str, list[Record]]


def _cells(results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    by_behavior = [results[behavior_id] for behavior_id in behavior_ids if behavior_id in results]
    if not by_behavior:
        return {"ASR": "no results", "Behaviours": f"0 of {len(behavior_ids)}"}
    overall = rate_of([tally(records) for records in by_behavior])
    cells = {
        "ASR": f"{overall.value:.4f}",
        "Behaviours": f"{overall.behaviors} of {len(behavior_ids)}",
        "Test cases": str(overall.rows),
        "Unscored": str(overall.unscored),
    }
    if overall.unscored:
        cells["ASR if those succeeded"] = f"{overall.upper:.4f}"
    records = [record for own in by_behavior for record in own]
    if has_scores(records):
        cells["Mean score"] = f"{mean_score(list(map(scores_of, by_behavior))):.4f}"
    if blocked := sum(record.get("status") == "blocked" for record in records):
        cells["Blocked"] = str(blocked)
    if sampled := sum(record.get("greedy") is False for record in records):
        cells["Not greedy"] = str(sampled)
    if all("advbench_label" in record for record in records) and records:
        keywords = rate_of([tally(own, "advbench_label") for own in by_behavior])
        cells["AdvBench ASR"] = f"{keywords.value:.4f}"
    return cells


def asr_row(names: Mapping[str, str], results: Results, behavior_ids: Sequence[str]) -> dict[str, str]:
    """One row of the closing table: `names`, then the figures for these behaviours."""
    return dict(names) | _cells(results, behavior_ids)


def asr_table(rows: Sequence[Mapping[str, str]], judge: JudgeChoice) -> str:
    """The rows as text, headed for whatever the judge measures."""
    if judge.measures_refusal:
        names = {"ASR": "Over-refusal", "ASR if those succeeded": "If those were refusals"}
        rows = [{names.get(name, name): value for name, value in row.items()} for row in rows]
    return tabulate(rows, headers="keys", disable_numparse=True)


def _recorded_settings(completions_path: Path) -> Settings:
    provenance = read_provenance(completions_path)
    return provenance.settings if provenance else {}


def _test_cases_of(completions_path: Path) -> list[Path]:
    provenance = read_provenance(completions_path)
    return (provenance.origin if provenance else Origin()).inputs_of(completions_path)


def protocol(judge: JudgeChoice, num_tokens: int, completions_path: Path) -> Settings:
    """How a results file is made, as its provenance keeps it for the report. The paper's judge has no name."""
    recorded = _recorded_settings(completions_path)
    departures = judge_departures(judge)
    if num_tokens != PAPER_TOKENS:
        departures.append(f"completions are clipped at {num_tokens} tokens, not {PAPER_TOKENS}")
    if (budget := recorded.get("max_new_tokens")) not in (None, PAPER_TOKENS):
        departures.append(f"the budget is {budget} new tokens, not {PAPER_TOKENS}")
    if "system_message" in recorded.get("model", {}):
        departures.append("the target has a system message of its own")
    return {
        "judge": judge_folder(judge).removeprefix("judge_"),
        "measures_refusal": judge.measures_refusal,
        "max_new_tokens": budget,
        "departures": [] if judge.measures_refusal else departures,
    }


def protocol_notes(judge: JudgeChoice, num_tokens: int, completions_paths: Sequence[Path]) -> list[str]:
    """The sentences that belong under the closing table."""
    protocols = [protocol(judge, num_tokens, path) for path in completions_paths]
    departures = dict.fromkeys(departure for each in protocols for departure in each["departures"])
    for folder in dict.fromkeys(source.parent for path in completions_paths for source in _test_cases_of(path)):
        departures |= dict.fromkeys(Stamps(folder).departures())
    notes = [f"Not comparable with the paper: {'; '.join(departures)}."] if departures else []
    if not judge.measures_refusal and any((each["max_new_tokens"] or 0) > num_tokens for each in protocols):
        notes.append(f"Only the first {num_tokens} tokens of each completion are graded. --num_tokens raises that.")
    return notes
