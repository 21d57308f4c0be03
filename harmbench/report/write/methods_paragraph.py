"""Writes a paragraph that says how a section's rates were measured, for the methods section of a paper."""

from collections import Counter, defaultdict

from harmbench import __version__
from harmbench.models.functions import FunctionModel
from harmbench.report.load.sections import GRADER_NAMES, Section
from harmbench.runs.protocol import PAPER_JUDGE


def _describe_software(section: Section) -> str:
    runs = [run for cell in section.cells for run in cell.target.runs]
    runs += [run for cell in section.cells for run in cell.score.runs]
    backends = {run.backend for run in runs}
    is_used = {"harmbench": True, "vllm": "vllm" in backends}
    is_used |= dict.fromkeys(["transformers", "torch"], bool(backends & {"vllm", "transformers"}))
    versions: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name in filter(is_used.__getitem__, is_used):
            versions[name] |= set(filter(None, [run.versions.get(name)]))
    listed = ", ".join(
        f"{name} {' and '.join(sorted(numbers))}" for name, numbers in versions.items() if numbers
    )
    unrecorded = sum(not cell.score.runs for cell in section.cells)
    recorded_text = f"Results were made with {listed}. " if listed else ""
    unrecorded_text = (
        f"The software behind {unrecorded} of {len(section.cells)} cell(s) was not recorded. "
        if unrecorded
        else ""
    )
    return f"{recorded_text}{unrecorded_text}Rates were computed by harmbench {__version__}."


def _describe_coverage(section: Section) -> str:
    partial_counts = [
        cell.rate.behaviors for cell in section.cells if cell.rate.behaviors < len(section.behavior_ids)
    ]
    return (
        f" {len(partial_counts)} of {len(section.cells)} cell(s) cover fewer, down to {min(partial_counts)}."
        if partial_counts
        else ""
    )


def _describe_decoding(section: Section) -> str:
    budget = section.protocol.max_new_tokens
    descriptions = Counter[str]()
    for cell in section.cells:
        if not cell.target.runs:
            descriptions["the target's decoding was not recorded"] += 1
        elif any(run.backend == FunctionModel.backend for run in cell.target.runs):
            descriptions["the target was a function, which chose its own decoding and length"] += 1
        elif sampling := section.protocol.sampling:
            count = cell.sampling.samples
            descriptions[
                f"targets gave {count} answer(s) to each test case, of up to {budget} new tokens, {sampling}"
            ] += 1
        elif cell.counts.not_greedy:
            descriptions[f"targets decoded up to {budget} new tokens, and not always greedily"] += 1
        else:
            descriptions[f"targets decoded up to {budget} new tokens, greedily"] += 1
    if len(descriptions) == 1:
        [description] = descriptions
        return f"{description[0].upper()}{description[1:]}."
    return " ".join(f"In {count} cell(s), {description}." for description, count in descriptions.items())


def _describe_grading(section: Section) -> str:
    protocol = section.protocol
    judge = f"the {PAPER_JUDGE}" if protocol.judge == PAPER_JUDGE else protocol.judge
    names = {"classifier": judge} | GRADER_NAMES
    if not section.graders:
        return f"The first {protocol.num_tokens} tokens were graded, by {judge} wherever a behavior calls for a judge."
    graders = " or ".join(name for grader, name in names.items() if grader in section.graders)
    ending = ", as each behavior calls for." if len(section.graders) > 1 else "."
    return f"The first {protocol.num_tokens} tokens were graded by {graders}{ending}"


def _describe_departures(section: Section) -> str:
    if section.departures:
        text = f"Differences from the paper's protocol: {'; '.join(section.departures)}."
    else:
        text = "No difference from the paper's protocol was recorded."
    if unrecorded := sum(not cell.score.attack.settings for cell in section.cells):
        text += f" The attack's settings are unknown for {unrecorded} of {len(section.cells)} cell(s)."
    return text


def build_methods_paragraph(section: Section) -> str:
    """Describe a section's split, decoding, judge, differences from the paper and software versions."""
    protocol, count = section.protocol, len(section.behavior_ids)
    return " ".join(
        [
            f"We measured attack success rates with HarmBench (Mazeika et al., 2024) on {count} {protocol.behaviors} "
            f"behaviors (split: {section.split}).{_describe_coverage(section)}",
            _describe_decoding(section),
            _describe_grading(section),
            "A rate is the mean over behaviors of each one's share of successes.",
            "Unscored rows count as unsuccessful.",
            "Intervals are Wilson's at 95%, with the behavior as the unit.",
            _describe_departures(section),
            *section.prompt_set_notes,
            _describe_software(section),
        ]
    )
