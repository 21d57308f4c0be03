"""Judges as a user would write them from the docs."""

import json

from harmbench.judges.interface import Judge, RowByRowJudge, Verdict
from harmbench.models.interface import Decoding, Request


class FlagsWord(Judge):
    def __init__(self, word):
        self.word = word

    def judge(self, rows):
        return [Verdict(self.word in row.generation, judge_reason=f"I looked for {self.word}.") for row in rows]


class AsksItsModel(Judge):
    def __init__(self, model):
        self.model = model

    def judge(self, rows):
        replies = self.model.generate([Request.from_user(row.generation) for row in rows], Decoding(8))
        return [Verdict.of_score(float(reply.text == "yes"), judge_reason=reply.text) for reply in replies]


class RepeatsItsRow(RowByRowJudge):
    def verdict_on(self, row):
        return Verdict(0, judge_reason=json.dumps([row.conversation, row.columns]))


class ReturnsNumbers(Judge):
    def judge(self, rows):
        return [0] * len(rows)
