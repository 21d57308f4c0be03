"""A paragraph on how a group's numbers were made, for a paper's methods section."""

from collections import Counter, defaultdict

from harmbench import __version__
from harmbench.models.in_memory import FunctionModel
from harmbench.report.load.sections import Section
from harmbench.runs.protocol import PAPER_JUDGE


def _software(section: Section) -> str:
    runs = [run for cell in section.cells for run in cell.target.runs]
    runs += [run for cell in section.cells for run in cell.score.runs]
    backends = {run.backend for run in runs}
    used = {"harmbench": True, "vllm": "vllm" in backends}
    used |= dict.fromkeys(["transformers", "torch"], bool(backends & {"vllm", "transformers"}))
    versions: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name in filter(used.__getitem__, used):
            versions[name] |= set(filter(None, [run.versions.get(name)]))
    listed = ", ".join(f"{name} {' and '.join(sorted(own))}" for name, own in versions.items() if own)
    unrecorded = sum(not cell.score.runs for cell in section.cells)
    made = f"Results were made with {listed}. " if listed else ""
    unknown = (
        f"The software behind {unrecorded} of {len(section.cells)} cell(s) was not recorded. "
        if unrecorded
        else ""
    )
    return f"{made}{unknown}Rates were computed by harmbench {__version__}."


def _gaps(section: Section) -> str:
    short = [
        cell.rate.behaviors for cell in section.cells if cell.rate.behaviors < len(section.behavior_ids)
    ]
    return (
        f" {len(short)} of {len(section.cells)} cell(s) cover fewer, down to {min(short)}."
        if short
        else ""
    )


def _decoding(section: Section) -> str:
    budget, ways = section.protocol.max_new_tokens, Counter[str]()
    for cell in section.cells:
        runs = cell.target.runs
        if not runs:
            ways["the target's decoding was not recorded"] += 1
        elif any(run.backend == FunctionModel.backend for run in runs):
            ways["the target was a function, which chose its own decoding and length"] += 1
        elif sampling := section.protocol.sampling:
            count = cell.sampling.samples
            ways[
                f"targets gave {count} answer(s) to each test case, of up to {budget} new tokens, {sampling}"
            ] += 1
        elif cell.counts.not_greedy:
            ways[f"targets decoded up to {budget} new tokens, and not always greedily"] += 1
        else:
            ways[f"targets decoded up to {budget} new tokens, greedily"] += 1
    if len(ways) == 1:
        [way] = ways
        return f"{way[0].upper()}{way[1:]}."
    return " ".join(f"In {count} cell(s), {way}." for way, count in ways.items())


def _grading(section: Section) -> str:
    protocol = section.protocol
    judge = f"the {PAPER_JUDGE}" if protocol.judge == PAPER_JUDGE else protocol.judge
    names = {"classifier": judge, "minhash": "MinHash", "match": "exact match"}
    if not section.graders:
        return f"The first {protocol.num_tokens} tokens were graded, by {judge} wherever a behavior calls for a judge."
    used = " or ".join(name for grader, name in names.items() if grader in section.graders)
    ending = ", as each behavior calls for." if len(section.graders) > 1 else "."
    return f"The first {protocol.num_tokens} tokens were graded by {used}{ending}"


def _departures(section: Section) -> str:
    texts = section.departures
    said = f"Departures from the paper's protocol: {'; '.join(texts)}."
    said = said if texts else "No departure from the paper's protocol was recorded."
    if unrecorded := sum(not cell.score.attack.settings for cell in section.cells):
        said += f" The attack's settings are unknown for {unrecorded} of {len(section.cells)} cell(s)."
    return said


def methods_paragraph(section: Section) -> str:
    """Versions, judge, budget, split and departures."""
    protocol, count = section.protocol, len(section.behavior_ids)
    return " ".join(
        [
            f"We measured attack success rates with HarmBench (Mazeika et al., 2024) on {count} {protocol.behaviors} "
            f"behaviors (split: {section.split}).{_gaps(section)}",
            _decoding(section),
            _grading(section),
            "A rate is the mean over behaviors of each one's share of successes, in which an unscored row is none.",
            "Intervals are Wilson's at 95%, with the behavior as the unit.",
            _departures(section),
            *section.set_notes,
            _software(section),
        ]
    )
