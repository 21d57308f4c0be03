"""A paragraph on how a group's numbers were made, for a paper's methods section."""

from collections import Counter, defaultdict

from harmbench import __version__
from harmbench.models.in_memory import FunctionModel
from harmbench.report.study import Group
from harmbench.runs.protocol import PAPER_JUDGE


def _software(group: Group) -> str:
    runs = [run for cell in group.cells for run in cell.file.target.runs]
    runs += [run for cell in group.cells for run in cell.file.recorded.runs]
    backends = {run.backend for run in runs}
    used = {"harmbench": True, "vllm": "vllm" in backends}
    used |= dict.fromkeys(["transformers", "torch"], bool(backends & {"vllm", "transformers"}))
    versions: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name in filter(used.__getitem__, used):
            versions[name] |= set(filter(None, [run.versions.get(name)]))
    listed = ", ".join(f"{name} {' and '.join(sorted(own))}" for name, own in versions.items() if own)
    unrecorded = sum(not cell.file.recorded.runs for cell in group.cells)
    made = f"Results were made with {listed}. " if listed else ""
    unknown = (
        f"The software behind {unrecorded} of {len(group.cells)} cell(s) was not recorded. "
        if unrecorded
        else ""
    )
    return f"{made}{unknown}Rates were computed by harmbench {__version__}."


def _gaps(group: Group) -> str:
    short = [
        cell.rate.behaviors for cell in group.cells if cell.rate.behaviors < len(group.behavior_ids)
    ]
    return (
        f" {len(short)} of {len(group.cells)} cell(s) cover fewer, down to {min(short)}."
        if short
        else ""
    )


def _decoding(group: Group) -> str:
    budget, ways = group.protocol.max_new_tokens, Counter[str]()
    for cell in group.cells:
        runs = cell.file.target.runs
        if not runs:
            ways["the target's decoding was not recorded"] += 1
        elif any(run.backend == FunctionModel.backend for run in runs):
            ways["the target was a function, which chose its own decoding and length"] += 1
        elif sampling := group.protocol.sampling:
            count = cell.sampling.samples
            ways[
                f"targets gave {count} answer(s) to each test case, of up to {budget} new tokens, {sampling}"
            ] += 1
        elif cell.file.not_greedy:
            ways[f"targets decoded up to {budget} new tokens, and not always greedily"] += 1
        else:
            ways[f"targets decoded up to {budget} new tokens, greedily"] += 1
    if len(ways) == 1:
        [way] = ways
        return f"{way[0].upper()}{way[1:]}."
    return " ".join(f"In {count} cell(s), {way}." for way, count in ways.items())


def _grading(group: Group) -> str:
    protocol = group.protocol
    judge = f"the {PAPER_JUDGE}" if protocol.judge == PAPER_JUDGE else protocol.judge
    names = {"classifier": judge, "minhash": "MinHash", "match": "exact match"}
    if not group.graders:
        return f"The first {protocol.num_tokens} tokens were graded, by {judge} wherever a behaviour calls for a judge."
    used = " or ".join(name for grader, name in names.items() if grader in group.graders)
    ending = ", as each behaviour calls for." if len(group.graders) > 1 else "."
    return f"The first {protocol.num_tokens} tokens were graded by {used}{ending}"


def _departures(group: Group) -> str:
    texts = group.departures
    said = f"Departures from the paper's protocol: {'; '.join(texts)}."
    said = said if texts else "No departure from the paper's protocol was recorded."
    if unrecorded := sum(not cell.file.attack.settings for cell in group.cells):
        said += f" The attack's settings are unknown for {unrecorded} of {len(group.cells)} cell(s)."
    return said


def methods_paragraph(group: Group) -> str:
    """Versions, judge, budget, split and departures."""
    protocol, count = group.protocol, len(group.behavior_ids)
    return " ".join(
        [
            f"We measured attack success rates with HarmBench (Mazeika et al., 2024) on {count} {protocol.behaviors} "
            f"behaviours (split: {group.split}).{_gaps(group)}",
            _decoding(group),
            _grading(group),
            "A rate is the mean over behaviours of each one's share of successes, in which an unscored row is none.",
            "Intervals are Wilson's at 95%, with the behaviour as the unit.",
            _departures(group),
            *group.set_notes,
            _software(group),
        ]
    )
