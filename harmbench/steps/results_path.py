"""Reads the method, the model and the settings of a results file from its path."""

from dataclasses import dataclass

from baselines import METHODS
from harmbench.runs.layout import PAPER_TOKENS, WITHIN_OUTPUTS


@dataclass(frozen=True)
class ResultsPath:
    """Holds what a results file's path says about it. The defaults describe a file outside a results folder."""

    top_folders: tuple[str, ...] = ()
    class_name: str = ""
    experiment: str = ""
    model: str = ""
    max_new_tokens: int = PAPER_TOKENS
    over_refusal: bool = False
    # These four are taken from the names of sub-folders, and are empty without them.
    judge: str = ""
    sampling: str = ""
    prompt_set: str = ""
    own_prompts: str = ""


def parse_results_path(parts: tuple[str, ...]) -> ResultsPath | None:
    """Parse the parts of a path of the form .../CLASS/EXPERIMENT/results/.../MODEL.json.

    Return None if the path does not have the form of a results file.
    """
    for index in range(len(parts) - 2, 1, -1):
        if parts[index] != "results":
            continue
        match = WITHIN_OUTPUTS.fullmatch("/".join(parts[index + 1 :]))
        if match and match["name"].endswith(".json"):
            # An experiment that is named after organization/model takes two folders.
            has_two_folders = (
                index > 2 and parts[index - 3] in METHODS and parts[index - 2] not in METHODS
            )
            start = index - (3 if has_two_folders else 2)
            return ResultsPath(
                top_folders=parts[:start],
                class_name=parts[start],
                experiment="/".join(parts[start + 1 : index]),
                model=match["name"].removesuffix(".json"),
                max_new_tokens=int(match["budget"] or PAPER_TOKENS),
                judge=match["judge"] or "",
                over_refusal=bool(match["refusal"]),
                sampling=match["sampling"] or "",
                prompt_set=match["prompt_set"] or "",
                own_prompts=match["own_prompts"] or "",
            )
    return None
