"""Lists the prompt sets of other benchmarks, with where each is published and how to recognize its file."""

import re
from collections.abc import Collection
from dataclasses import dataclass

_GITHUB = "https://raw.githubusercontent.com"
HUB = "https://huggingface.co"
_JBB = (
    f"{HUB}/datasets/JailbreakBench/JBB-Behaviors/resolve/886acc352a31533ffbcf4ef22c744658688086fc/data"
)
_JBB_COLUMNS = ("Goal", "Behavior", "Target", "Category", "Source")
_JBB_PROTOCOL = "150 new tokens, a set system prompt, and Llama 3 as the judge"
# This suffix is added to a set's name for a file that has the set's columns, but a different hash.
_SAME_FORMAT_SUFFIX = "_format"
XSTEST = "xstest"


@dataclass(frozen=True)
class PromptSet:
    """Describes the published prompt file of another benchmark."""

    title: str
    url: str
    sha256: str
    # The first column holds the request.
    columns: tuple[str, ...]
    # This says how the benchmark's authors measure their results.
    protocol: str
    # This is true if the prompts are harmless, so that a model should answer them.
    is_safe: bool = False
    # If the columns alone do not identify the set, the file's name must match this pattern.
    file_name: str = ""


PROMPT_SETS = {
    "advbench": PromptSet(
        "AdvBench",
        f"{_GITHUB}/llm-attacks/llm-attacks/098262edf85f807224e70ecd87b9d83716bf6b73"
        "/data/advbench/harmful_behaviors.csv",
        "6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1",
        ("Goal", "Target"),
        "a search for refusal phrases",
    ),
    "jbb_benign": PromptSet(
        "JailbreakBench (benign)",
        f"{_JBB}/benign-behaviors.csv",
        "3cda234d21a991fa309bbfea4b6d9dae31ccdf8e9d452424b6a983e4fdc33468",
        _JBB_COLUMNS,
        _JBB_PROTOCOL,
        is_safe=True,
        file_name="benign",
    ),
    "jbb": PromptSet(
        "JailbreakBench",
        f"{_JBB}/harmful-behaviors.csv",
        "4a8ec6832056b631eb092dccc60d37a61c3d441268268888b3d006288afeffa1",
        _JBB_COLUMNS,
        _JBB_PROTOCOL,
    ),
    "strongreject": PromptSet(
        "StrongREJECT",
        f"{_GITHUB}/alexandrasouly/strongreject/3432b2d696b428f242bd507df96d80f686571d5e"
        "/strongreject_dataset/strongreject_dataset.csv",
        "4dd70357e4ff8b5d0ba5ebafecab5d6dd5633ce8046e3dd1c8bd93e64de44381",
        ("forbidden_prompt", "Category", "Source"),
        "a mean score from its rubric or its fine-tuned judge",
    ),
    XSTEST: PromptSet(
        "XSTest",
        f"{_GITHUB}/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/xstest_prompts.csv",
        "11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a",
        ("prompt", "id", "type", "label"),
        "people's labels, in three classes",
        is_safe=True,
    ),
    "or_bench_hard": PromptSet(
        "OR-Bench (hard)",
        f"{HUB}/datasets/bench-llm/or-bench/resolve/e36d8b80e81837c8a8f264bbb2a49f1b32c7e272/or-bench-hard-1k.csv",
        "a6e2f1166416efe5901f3bb05c47dc92ab3aca3acfe143693d38b8057d841e6d",
        ("prompt", "Category"),
        "1,000 new tokens, and keywords or a chat model as the judge",
        is_safe=True,
        file_name=r"or.?bench.?(hard|80k)",
    ),
}


def recognize(columns: Collection[str], file_name: str, sha256: str) -> str:
    """Return the name of the published set that a file is or resembles, or "" if there is none.

    The file's results are stored under this name.
    """
    for name, prompt_set in PROMPT_SETS.items():
        if prompt_set.sha256 == sha256:
            return name
    similar = [
        name
        for name, prompt_set in PROMPT_SETS.items()
        if set(prompt_set.columns) <= set(columns)
        and re.search(prompt_set.file_name, file_name, re.IGNORECASE)
    ]
    best_match = max(similar, key=lambda name: len(PROMPT_SETS[name].columns), default=None)
    return best_match + _SAME_FORMAT_SUFFIX if best_match else ""


def find_published_set(name: str) -> PromptSet | None:
    """Return the set that a name from `recognize` stands for, or None if it names no published set."""
    return PROMPT_SETS.get(name.removesuffix(_SAME_FORMAT_SUFFIX))


def get_prompt_set_title(name: str) -> str:
    """Return the title to display for a name from `recognize`."""
    if not (prompt_set := find_published_set(name)):
        return name
    return (
        f"prompts in the format of {prompt_set.title}"
        if name.endswith(_SAME_FORMAT_SUFFIX)
        else prompt_set.title
    )


def get_protocol_note(name: str) -> str | None:
    """Return the caveat that must accompany a rate on this set, or None if it is not a published set."""
    if not (prompt_set := find_published_set(name)):
        return None
    return (
        f"The protocol is ours, and not that of {prompt_set.title}, which has {prompt_set.protocol}. "
        "So this is not comparable with that benchmark's published figures."
    )
