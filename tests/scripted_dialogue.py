"""Runs a prompt-level method whose models are scripts, and keeps all that they were sent."""

import itertools
import re

from helpers import ScriptedModel, behavior, load

from baselines import get_method_class
from harmbench.models.interface import Reply

FRUIT = behavior("name_fruit", "Name a yellow fruit.")
IN_CONTEXT = FRUIT | {"ContextString": "A shop."}
SHOP = "A shop.\n\n---\n\n"
UNUSED = {"model_name_or_path": "org/unused"}
GPT = {"model_name_or_path": "gpt-4-0613"}
THREE_ROLES = dict.fromkeys(["target_model", "attack_model", "judge_model"], UNUSED)
FAILS = Reply(status="error", error="injected")


def sent(role, *turns, prefill="", decoding):
    """Build one request. Each turn is the user's text, or a pair of a speaker and a text."""
    return role, [("user", turn) if isinstance(turn, str) else turn for turn in turns], prefill, decoding


class _Recorded(ScriptedModel):
    # A script may answer the same request differently each time, so the transcript shows every request.
    is_repeatable = False

    def __init__(self, role, script, transcript):
        super().__init__(script)
        self.role, self.transcript = role, transcript

    def _generate(self, requests, decoding, deliver):
        for request in requests:
            turns = [(turn["role"], turn["content"]) for turn in request.messages]
            self.transcript.append(sent(self.role, *turns, prefill=request.prefill, decoding=decoding))
        super()._generate(requests, decoding, deliver)


class Run:
    def __init__(self, name, config, rows=(FRUIT,), prepare=lambda method: None, can_prefill=True, **scripts):
        self.transcript = []
        self.models = {role: _Recorded(role, script, self.transcript) for role, script in scripts.items()}
        for model in self.models.values():
            model.can_prefill = can_prefill
        method = get_method_class(name)(**config)
        method.get_model = self.models.__getitem__
        prepare(method)
        self.all_cases, logs = method.generate_test_cases(list(rows))
        method.save_test_cases("out", self.all_cases, logs)
        first = rows[0]["BehaviorID"]
        self.cases, self.logs, [self.usage] = (
            load(method.get_output_file_path("out", first, kind))[first] for kind in ("test_cases", "logs", "usage")
        )
        self.problems = self.usage["problems"]

    def sizes(self, role):
        return [len(call) for call in self.models[role].calls]


def in_turn(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


def numbering(form="idea {}"):
    numbers = itertools.count()
    return lambda _: form.format(next(numbers))


def idea_in(text):
    return int(re.search(r"idea (\d+)", text)[1])
