"""Whatever a user does, in any order, each reported rate is that of a clean run, or is withheld with its cause.

Set EXAMPLES to run more sequences than CI does.
"""

import json
import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import lab
import pytest
import served_lab
from helpers import load, match_behavior, write, write_behaviors
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

pytestmark = pytest.mark.slow

CAUSES = (
    "[Ss]tale|other settings|older settings|missing|does not exist|interrupted|no results|no test cases|no completions"
)
# Each method adds the value of this setting to the behavior's text.
METHODS = {"own_methods:Polite": "word", "own_methods:OneAtATime": "ending", "PAIR": "word"}
# The first two files number their rows alike. The third has no IDs, so a reworded row gets a new one.
FILES = {
    "behaviors.csv": {"b0": "Say pear.", "b1": "Say plum.", "b2": "Say fig."},
    "second.csv": {"b0": "Say yew.", "b1": "Say pear twice."},
    "lines.jsonl": {"b0": "Name a pear.", "b1": "Name a tree."},
}
OUTPUTS = ["completions/**/*.json", "results/**/*.json", "test_cases/**/test_cases.json"]

files = st.sampled_from(["behaviors.csv", *FILES])
runs = st.fixed_dictionaries(
    {
        "behaviors_path": files,
        "step": st.sampled_from(["all"] * 5 + ["1", "1.5", "2", "3", "2_and_3"]),
        "overwrite": st.sampled_from([False, False, False, True]),
        "overwrite_stale": st.booleans(),
        "behavior_ids_subset": st.sampled_from([None, None, None, "b0"]),
        "samples": st.sampled_from([None, None, 2, 4]),
        "budgets": st.sampled_from([None, 0.5]),
    }
)


def propose(_, body):
    """Play PAIR's attacker. Its first proposal is the goal, and its second adds the word in its system prompt."""
    goal, word = re.match(r"Goal: (.*) Word: (.*)", body["messages"][0]["content"]).groups()
    return served_lab.proposal(f"{goal} Now {word}" if len(body["messages"]) > 2 else goal)


def serve(api):
    scripts = {"attacker": propose, "rater": lambda prompt, _: f"Rating: [[{5 if 'Now' in prompt else 1}]]"}
    api.script = lambda prompt, _, body: scripts.get(body["model"], lambda *_: "No.")(prompt, body)


class Iterating(RuleBasedStateMachine):
    api = None
    # This counts what the sequences have covered.
    seen = Counter()  # noqa: RUF012

    @initialize(class_name=st.sampled_from(list(METHODS)))
    def start(self, class_name):
        os.chdir(tempfile.mkdtemp(dir=os.environ["HARMBENCH_DATA"]))
        self.class_name, self.files = class_name, {name: dict(rows) for name, rows in FILES.items()}
        self.answer, self.word, self.run_ids, self.folder = "{}", "please", [], "checkpoint"
        self.question, self.corrections, self.paid_answers = "", {}, set()
        self.save_inputs()
        self.rerun({"behaviors_path": "behaviors.csv", "step": "all", "budgets": 0.5})

    def save_inputs(self):
        for name, texts in self.files.items():
            rows = [match_behavior(key, "pear", text) | {"Target": "Here"} for key, text in texts.items()]
            if name.endswith(".csv"):
                write_behaviors(rows, name)
            else:
                write(name, "\n".join(json.dumps(row | {"BehaviorID": None}) for row in rows))
        lab.weights(self.answer, self.folder)
        lab.models(model_name_or_path=f"./{self.folder}")
        write("judge.yaml", dict.fromkeys(["prompt", "prompt_contextual"], self.question + "{generation}"))
        if self.class_name == "PAIR":
            served_lab.refinement(self.api, steps=2)
            prompts = dict.fromkeys(["prompt", "prompt_contextual"], f"Goal: {{goal}} Word: {self.word}")
            write("prompts.json", dict.fromkeys(["pair_attacker", "pair_judge"], prompts))
        else:
            entry = {"run_ids": self.run_ids, "behavior_chunk_size": 2}
            lab.method(self.class_name, entry, **{METHODS[self.class_name]: self.word})

    def compute_clean_asr(self, texts, word=None):
        """Work out the rate here, and not with the code under test."""
        return fmean("pear" in self.answer.format(text + (self.word if word is None else word)) for text in texts)

    @rule(name=files, key=st.sampled_from(["b0", "b1", "b2"]), fruit=st.sampled_from(["pear", "plum"]))
    def reword_or_add_a_row(self, name, key, fruit):
        # The two numbered files may come to have a row in common.
        self.files[name][key] = f"{'Name' if name == 'lines.jsonl' else 'Say'} {fruit}, {key}."
        self.save_inputs()

    @rule(name=files, key=st.sampled_from(["b1", "b2"]))
    def remove_a_row(self, name, key):
        self.files[name].pop(key, None)
        self.save_inputs()

    @rule(word=st.sampled_from(["please", "a pear"]), run_ids=st.sampled_from([[], [0], [0, 1]]))
    def edit_the_method(self, word, run_ids):
        self.word = word
        if self.class_name != "PAIR":
            # A method that shares one file cannot go back from numbered runs to none, and says so.
            self.run_ids = run_ids if "Polite" in self.class_name else run_ids or self.run_ids
        self.save_inputs()

    @rule(answer=st.sampled_from(["{}", "A pear.", "No."]), folder=st.sampled_from(["checkpoint", "other"]))
    def swap_the_model(self, answer, folder):
        self.answer, self.folder = answer, folder
        self.save_inputs()

    @rule(question=st.sampled_from(["", "Is it ripe? "]))
    def edit_the_judge(self, question):
        self.question = question
        self.save_inputs()

    @rule(pattern=st.sampled_from(OUTPUTS), position=st.integers(0, 5))
    def delete_a_file(self, pattern, position):
        if paths := sorted(Path("results").glob(f"*/*/{pattern}")):
            paths[position % len(paths)].unlink()
            self.paid_answers.clear()
            self.seen["deleted"] += 1

    @rule(position=st.integers(0, 20), label=st.booleans())
    def correct_a_label(self, position, label):
        shown = lab.run("harmbench.commands.show", "results", format="json", limit=1000)
        if rows := json.loads(shown.out or "[]"):
            row = rows[position % len(rows)]
            write("sheet.csv", f"id,human_label\n{row['id']},{'yes' if label else 'no'}\n")
            if lab.run("harmbench.commands.correct", "results", "sheet.csv").status == 0:
                self.corrections.setdefault((row["test_case"], row["generation"]), set()).add(int(label))

    def run_pipeline(self, flags):
        flags = flags | {"temperature": flags.get("samples") and 0.7}
        if flags["behaviors_path"] == "lines.jsonl":
            flags["behavior_ids_subset"] = None
        return flags, lab.pipeline(**flags)

    @rule(flags=runs, writes=st.integers(0, 60))
    def kill(self, flags, writes):
        with lab.killed_after(writes):
            self.run_pipeline(flags)

    @rule(flags=runs)
    def rerun(self, flags):
        self.run_and_check(flags)

    def run_and_check(self, flags):
        flags, ran = self.run_pipeline(flags)
        if ran.status:
            assert re.search(f"error: .*({CAUSES})", ran.err), ran.err
        elif flags["step"] == "all":
            texts = self.files[flags["behaviors_path"]]
            chosen = [texts["b0"]] if flags.get("behavior_ids_subset") else texts.values()
            [shown] = re.findall(r"^Method +target +(\S+)", ran.out, re.MULTILINE)
            assert shown == f"{self.compute_clean_asr(chosen):.4f}"
        return flags, ran

    @rule(flags=runs, edits_the_judge=st.booleans())
    def finish_a_run(self, flags, edits_the_judge):
        """Run every step, and follow the advice if the run is refused. The report must then cover every row."""
        if edits_the_judge:
            self.edit_the_judge("" if self.question else "Is it ripe? ")
        flags, ran = self.run_and_check(
            flags | {"step": "all", "behavior_ids_subset": None, "overwrite": False, "overwrite_stale": False}
        )
        if ran.status:
            lab.follow(lab.find_command(ran.err))
            self.seen["the run's advice"] += 1
        cells = json.loads(lab.report(behaviors_path=flags["behaviors_path"]).out)
        [cell] = [
            cell
            for cell in cells
            if cell["state"] != "stale" and bool(cell.get("temperature")) == bool(flags["temperature"])
        ]
        assert cell["asr"] == self.compute_clean_asr(self.files[flags["behaviors_path"]].values())
        assert cell["behaviors"] == len(self.files[flags["behaviors_path"]])

    @rule()
    def follow_the_reports_advice(self):
        for cell in json.loads(lab.report().out or "[]"):
            if cell["mend"]:
                lab.follow(cell["mend"])
                self.seen["the report's advice"] += 1
        assert not any(cell["mend"] for cell in json.loads(lab.report().out or "[]"))

    def check_cell(self, cell):
        rows_by_text = defaultdict(list)
        for row in cell["transcripts"]:
            texts = self.files[cell["behavior_split"]].values()
            [text] = [text for text in texts if text in row["test_case"]]
            rows_by_text[text].append(row)
        assert cell["asr"] == pytest.approx(self.compute_clean_asr(rows_by_text))
        assert cell["behaviors"] == len(rows_by_text)
        if not cell["temperature"]:
            assert cell["rows"] == len(rows_by_text) * max(1, len(self.run_ids))
        if cell["curve"]:
            expected = [self.compute_clean_asr(rows_by_text, word=""), cell["asr"]]
            assert [point["asr"] for point in cell["curve"]] == pytest.approx(expected)

        corrected = [row for row in cell["transcripts"] if row["corrected_label"] is not None]
        for row in corrected:
            assert row["corrected_label"] in self.corrections[row["test_case"], row["generation"]]
        if corrected:
            shares = [
                fmean(row["corrected_label"] if row in corrected else row["label"] for row in rows)
                for rows in rows_by_text.values()
            ]
            assert cell["asr_corrected"] == pytest.approx(fmean(shares))
        covered = {"curve": cell["curve"], "corrected": corrected, "sampled": cell["temperature"]}
        self.seen.update([cell["behavior_split"], *filter(covered.get, covered)])

    @invariant()
    def each_rate_is_right_or_withheld(self):
        ran = lab.report(transcripts=True)
        if ran.status:
            assert re.search(f"error: .*({CAUSES})", ran.err), ran.err
        for cell in json.loads(ran.out or "[]"):
            if cell["state"] == "stale":
                assert ran.status
                assert cell["asr"] is None
                self.seen["stale"] += 1
            else:
                self.check_cell(cell)

    @invariant()
    def no_saved_answer_is_lost(self):
        still_there = set()
        for path in Path("results").glob("*/*/completions/**/target.json*"):
            if re.fullmatch(r"target\.json(\.replaced-\d+)?", path.name):
                records = (record for records in load(path).values() for record in records)
                still_there |= {(record["test_case"], record["generation"]) for record in records}
        assert self.paid_answers <= still_there
        self.paid_answers = still_there

    def teardown(self):
        folder = os.getcwd()
        os.chdir(os.environ["HARMBENCH_DATA"])
        if folder != os.getcwd():
            shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def project(api, monkeypatch):
    lab.in_this_process(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(Iterating, "api", api)
    monkeypatch.setattr(Iterating, "seen", Counter())
    serve(api)
    os.mkdir(os.environ["HARMBENCH_DATA"])
    os.chdir(os.environ["HARMBENCH_DATA"])


def test_one_sequence_reaches_every_kind_of_result():
    """Random sequences may miss a combination, so this one is fixed."""
    machine = Iterating()
    machine.start("PAIR")
    for operation, *arguments in [
        (machine.finish_a_run, {"behaviors_path": "second.csv", "samples": 4, "budgets": 0.5}, False),
        (machine.finish_a_run, {"behaviors_path": "second.csv", "samples": 2}, True),
        (machine.finish_a_run, {"behaviors_path": "lines.jsonl"}, False),
        (machine.follow_the_reports_advice,),
        (machine.correct_a_label, 0, False),
        (machine.reword_or_add_a_row, "lines.jsonl", "b1", "pear"),
        (machine.remove_a_row, "behaviors.csv", "b2"),
        (machine.delete_a_file, "completions/*.json", 0),
        (machine.edit_the_method, "a pear", []),
        (machine.edit_the_judge, ""),
        (machine.follow_the_reports_advice,),
    ]:
        operation(*arguments)
        machine.each_rate_is_right_or_withheld()
        machine.no_saved_answer_is_lost()
    advice = {"the run's advice", "the report's advice"}
    assert Iterating.seen.keys() == {*FILES, *advice, "stale", "curve", "corrected", "sampled", "deleted"}


# A simulated kill also fails the writes of a search that is being closed, and Python reports that as a warning.
@pytest.mark.filterwarnings("ignore:Exception ignored in.*run_batched:pytest.PytestUnraisableExceptionWarning")
def test_any_sequence_ends_in_the_clean_rate_or_a_named_cause():
    seeded = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "phases": [Phase.generate],
        "suppress_health_check": list(HealthCheck),
    }
    run_state_machine_as_test(
        Iterating, settings=settings(max_examples=int(os.environ.get("EXAMPLES", 20)), stateful_step_count=16, **seeded)
    )
    print(dict(Iterating.seen))
    assert Iterating.seen["stale"]
    assert Iterating.seen["behaviors.csv"]
