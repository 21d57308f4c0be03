"""Runs a judge on labeled completions in the way that step 3 would, and lists where it differs from their labels."""

from dataclasses import replace

from harmbench.judges.choice import JudgeChoice
from harmbench.judges.clipping import make_clipper
from harmbench.judges.factory import check_judge, make_judge
from harmbench.judges.interface import Verdict, run_judge
from harmbench.judges.labeled import LabeledRow
from harmbench.judges.sheets import HUMAN_LABEL
from harmbench.judges.trial import run_trial
from harmbench.runs.records import find_deciding_turn
from harmbench.support.console import make_progress_bar
from harmbench.support.files import JsonObject


def judge_labeled_rows(
    labeled: list[LabeledRow], choice: JudgeChoice, backend: str, num_tokens: int
) -> list[Verdict]:
    """Return the judge's verdict on each completion. A conversation gets the verdict on its deciding turn."""
    check_judge(choice, backend)
    truncate = make_clipper(choice, num_tokens).clip
    verdicts_by_item: list[list[Verdict]] = [[] for _ in labeled]
    rows, owners = [], []
    for item, verdicts in zip(labeled, verdicts_by_item, strict=True):
        for row in (*item.earlier_turns, item.row):
            label = choice.label_if_empty(row.generation, choice.measures_refusal)
            if label is None:
                rows.append(choice.select_inputs(replace(row, generation=truncate(row.generation))))
                owners.append(verdicts)
            else:
                verdicts.append(Verdict(label))

    judge = make_judge(choice, backend)
    run_trial(judge, choice, choice.select_inputs(labeled[0].row).columns)
    with make_progress_bar(len(rows), "Labels", "label") as bar:
        for owner, verdict in zip(owners, run_judge(judge, rows, lambda *_: bar.update()), strict=True):
            owner.append(verdict)
    return [turns[find_deciding_turn([turn.label for turn in turns])] for turns in verdicts_by_item]


def list_disagreements(labeled: list[LabeledRow], verdicts: list[Verdict]) -> list[JsonObject]:
    """Describe each row of a sheet on which the judge and the person differ."""
    return [
        {"id": item.record["id"], "behavior": item.group, HUMAN_LABEL: item.truth} | verdict.to_record()
        for item, verdict in zip(labeled, verdicts, strict=True)
        if verdict.label != item.truth and HUMAN_LABEL in item.record
    ]
