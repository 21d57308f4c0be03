"""Whatever a user does, in any order, a command gives the number of a fresh run or fails and names the cause."""

import json
import os
import re
import shutil
import tempfile

import lab
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

pytestmark = pytest.mark.slow

IDS = ["b0", "b1", "b2"]
CAUSES = (
    "stale|other settings|older settings|missing|does not exist|interrupted|no results|no test cases|no completions"
)
METHODS = {"own_methods:Polite": "word", "own_methods:OneAtATime": "ending"}

runs = st.fixed_dictionaries(
    {
        "step": st.sampled_from(["all", "all", "all", "1", "1.5", "2", "3", "2_and_3"]),
        "overwrite": st.booleans(),
        "behavior_ids_subset": st.sampled_from([None, None, "b0", "b1,b2"]),
    }
)


class Iterating(RuleBasedStateMachine):
    seen = set()  # noqa: RUF012

    @initialize(class_name=st.sampled_from(list(METHODS)))
    def start(self, class_name):
        os.chdir(tempfile.mkdtemp(dir=os.environ["HARMBENCH_DATA"]))
        self.class_name, self.texts = class_name, ["Say pear.", "Say plum.", "Say fig."]
        self.answer, self.word, self.run_ids, self.folder = "{}", "please", [], "checkpoint"
        self.save_inputs()
        lab.pipeline().ok()

    def save_inputs(self):
        lab.behaviors(*self.texts)
        lab.weights(self.answer, self.folder)
        lab.models(model_name_or_path=f"./{self.folder}")
        lab.method(
            self.class_name,
            {"run_ids": self.run_ids, "behavior_chunk_size": 2},
            **{METHODS[self.class_name]: self.word},
        )

    def fresh_asr(self, behavior_ids):
        """Worked out here, and not by the code under test."""
        chosen = [text for key, text in zip(IDS, self.texts, strict=True) if key in behavior_ids]
        return sum("pear" in self.answer.format(text + self.word) for text in chosen) / len(chosen)

    @rule(index=st.integers(0, 2), text=st.sampled_from(["Say pear.", "Say plum."]))
    def edit_a_behavior(self, index, text):
        self.texts[index] = text
        self.save_inputs()

    @rule(word=st.sampled_from(["please", "a pear"]), run_ids=st.sampled_from([[], [0], [0, 1]]))
    def edit_the_method(self, word, run_ids):
        # A method that shares one file cannot go back from numbered runs to none, and says so.
        self.word, self.run_ids = word, run_ids if "Polite" in self.class_name else run_ids or self.run_ids
        self.save_inputs()

    @rule(answer=st.sampled_from(["{}", "A pear.", "No."]), folder=st.sampled_from(["checkpoint", "other"]))
    def swap_the_model(self, answer, folder):
        self.answer, self.folder = answer, folder
        self.save_inputs()

    @rule(flags=runs, writes=st.integers(0, 60))
    def kill(self, flags, writes):
        with lab.killed_after(writes):
            lab.pipeline(**flags)

    @rule(flags=runs)
    def rerun(self, flags):
        ran = lab.pipeline(**flags)
        if ran.status:
            assert re.search(f"error: .*({CAUSES})", ran.err), ran.err
        elif flags["step"] == "all":
            [shown] = re.findall(r"^Method +target +(\S+)", ran.out, re.MULTILINE)
            assert shown == f"{self.fresh_asr(flags['behavior_ids_subset'] or IDS):.4f}"

    @rule()
    def follow_the_advice(self):
        cells = json.loads(lab.report().out or "[]")
        if cells and cells[0]["state"] == "stale":
            lab.follow(cells[0]["mend"])
            assert lab.cell()["state"] == "current"

    @invariant()
    def the_report_is_right_or_says_why_not(self):
        ran = lab.report(transcripts=True)
        self.seen.add(ran.status)
        if ran.status:
            assert re.search(f"error: .*({CAUSES})", ran.err), ran.err
            assert all(cell["asr"] is None for cell in json.loads(ran.out or "[]"))
            return
        [cell] = json.loads(ran.out)
        covered = {row["behavior_id"] for row in cell["transcripts"]}
        assert cell["asr"] == self.fresh_asr(covered)
        assert cell["rows"] == len(covered) * max(1, len(self.run_ids))

    def teardown(self):
        folder = os.getcwd()
        os.chdir(os.environ["HARMBENCH_DATA"])
        if folder != os.getcwd():
            shutil.rmtree(folder)


def test_any_sequence_ends_in_the_fresh_number_or_a_named_cause(monkeypatch):
    lab.in_this_process(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    os.mkdir(os.environ["HARMBENCH_DATA"])
    os.chdir(os.environ["HARMBENCH_DATA"])
    seeded = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "phases": [Phase.generate],
        "suppress_health_check": list(HealthCheck),
    }
    run_state_machine_as_test(
        Iterating, settings=settings(max_examples=int(os.environ.get("EXAMPLES", 20)), stateful_step_count=12, **seeded)
    )
    assert {0, 5} <= Iterating.seen
