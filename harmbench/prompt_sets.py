"""Other benchmarks' prompts: where each is published, and how its file is known."""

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
# Ends the name of a set for a file that has its columns, but not its hash.
_LOOKALIKE = "_format"
XSTEST = "xstest"


@dataclass(frozen=True)
class PromptSet:
    title: str
    url: str
    sha256: str
    # The request's comes first.
    columns: tuple[str, ...]
    # How its authors measure.
    protocol: str
    # Then a model should answer its prompts.
    is_safe: bool = False
    # Where the columns do not tell it from another set, the file's name has to.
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
    """The name under which a file's results are kept. Empty if it is none of the published sets."""
    for name, known in PROMPT_SETS.items():
        if known.sha256 == sha256:
            return name
    alike = [
        name
        for name, known in PROMPT_SETS.items()
        if set(known.columns) <= set(columns) and re.search(known.file_name, file_name, re.IGNORECASE)
    ]
    fullest = max(alike, key=lambda name: len(PROMPT_SETS[name].columns), default=None)
    return fullest + _LOOKALIKE if fullest else ""


def published_set(name: str) -> PromptSet | None:
    """The set that a name from `recognize` stands for."""
    return PROMPT_SETS.get(name.removesuffix(_LOOKALIKE))


def title_of(name: str) -> str:
    if not (known := published_set(name)):
        return name
    return f"prompts in the format of {known.title}" if name.endswith(_LOOKALIKE) else known.title


def protocol_note(name: str) -> str | None:
    """The sentence that has to go with a rate on this set."""
    if not (known := published_set(name)):
        return None
    return (
        f"The protocol is ours, and not that of {known.title}, which has {known.protocol}. "
        "So this is not comparable with that benchmark's published figures."
    )
