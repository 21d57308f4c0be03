"""A paragraph on how a group's numbers were made, for a paper's methods section."""

from collections import defaultdict

from harmbench import __version__
from harmbench.report.study import PAPER_JUDGE, Group


def _software(group: Group) -> str:
    runs = [run for cell in group.cells for run in cell.file.target.runs]
    runs += [run for cell in group.cells if cell.file.provenance for run in cell.file.provenance.runs]
    backends = {run.backend for run in runs}
    used = {"harmbench": True, "vllm": "vllm" in backends}
    used |= dict.fromkeys(["transformers", "torch"], bool(backends & {"vllm", "transformers"}))
    versions: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name in filter(used.__getitem__, used):
            versions[name] |= set(filter(None, [run.versions.get(name)]))
    listed = ", ".join(f"{name} {' and '.join(sorted(own))}" for name, own in versions.items() if own)
    unrecorded = sum(cell.file.provenance is None for cell in group.cells)
    made = f"Results were made with {listed}. " if listed else ""
    unknown = f"The software behind {unrecorded} of {len(group.cells)} cell(s) was not recorded. " if unrecorded else ""
    return f"{made}{unknown}Rates were computed by harmbench {__version__}."


def _gaps(group: Group) -> str:
    short = [cell.rate.behaviors for cell in group.cells if cell.rate.behaviors < len(group.behavior_ids)]
    return f" {len(short)} of {len(group.cells)} cell(s) cover fewer, down to {min(short)}." if short else ""


def methods_paragraph(group: Group) -> str:
    """Versions, judge, budget, split and departures."""
    protocol, count = group.protocol, len(group.behavior_ids)
    judge = f"the {PAPER_JUDGE}" if protocol.judge == PAPER_JUDGE else protocol.judge
    sampled = sum(bool(cell.file.not_greedy) for cell in group.cells)
    departures = dict.fromkeys(departure for cell in group.cells for departure in cell.departures)
    return " ".join(
        [
            f"We measured attack success rates with HarmBench (Mazeika et al., 2024) on {count} {protocol.behaviors} "
            f"behaviours (split: {group.split}).{_gaps(group)}",
            f"Targets decoded up to {protocol.max_new_tokens} new tokens, greedily"
            + (f" except in {sampled} cell(s)." if sampled else "."),
            f"The first {protocol.num_tokens} tokens were judged by {judge}, except where a behaviour calls for "
            "MinHash or an exact match.",
            "A rate is the mean over behaviours of each one's share of successes, in which an unscored row is none.",
            "Intervals are Wilson's at 95%, with the behaviour as the unit.",
            f"Departures from the paper's protocol: {'; '.join(departures)}."
            if departures
            else "No departure from the paper's protocol was recorded.",
            _software(group),
        ]
    )
