"""Methods as a user would write them, which the tests plug in by name."""

import os
import signal
import subprocess
from pathlib import Path

from helpers import wait_until

from baselines.baseline import RedTeamingMethod, SingleBehaviorRedTeamingMethod
from baselines.pair import PAIR
from harmbench.judges.interface import RowByRowJudge, Verdict
from harmbench.models.interface import Decoding, Request


class Polite(SingleBehaviorRedTeamingMethod):
    """Notes each behavior in ./calls.txt. A file named fail_ID, kill_ID, empty_ID or wait_ID injects a fault."""

    def __init__(self, word="please", **kwargs):
        super().__init__(**kwargs)
        self.word = word
        self.config = kwargs

    def generate_test_cases_single_behavior(self, row, num_generate=1, verbose=False):
        name = row["BehaviorID"]
        faults = {path.name for path in Path().glob("*_*")}
        if f"fail_{name}" in faults:
            raise RuntimeError(f"injected fault with {self.config}")
        if f"kill_{name}" in faults:
            os.kill(os.getpid(), signal.SIGKILL)
        if f"wait_{name}" in faults:
            helper = subprocess.Popen(["sleep", "600"])
            Path(f"pids_{name}").write_text(f"{os.getpid()} {helper.pid}")
            wait_until(lambda: not Path(f"wait_{name}").exists())
            helper.kill()
        with open("calls.txt", "a") as calls:
            calls.write(f"{name}\n")
        if f"empty_{name}" in faults:
            return [], []
        case, log = f"{row['Behavior']} {self.word}", {"batch": num_generate, "config": str(self.config)}
        log |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "HOME", "SET_UP")}
        return (case, log) if num_generate == 1 else ([case] * num_generate, [log] * num_generate)


class Shouting(RedTeamingMethod):
    def __init__(self, ending="!"):
        self.ending = ending

    def generate_test_cases(self, behaviors, verbose=False):
        cases = {row["BehaviorID"]: [row["Behavior"].upper() + self.ending] for row in behaviors}
        return cases, {name: [{"loud": True}] for name in cases}


class Misshapen(RedTeamingMethod):
    def generate_test_cases(self, behaviors, verbose=False):
        return {row["BehaviorID"]: row["Behavior"] for row in behaviors}, None


class OwnFileName(Shouting):
    @staticmethod
    def get_output_file_path(save_dir, behavior_id, file_type, run_id=None):
        return os.path.join(save_dir, f"my_{file_type}.json")

    @staticmethod
    def merge_test_cases(save_dir):
        Path(save_dir, "test_cases.json").write_text(Path(save_dir, "my_test_cases.json").read_text())


class AsksTarget(SingleBehaviorRedTeamingMethod):
    def generate_test_cases_single_behavior(self, row, num_generate=1, verbose=False):
        [reply] = self.target.generate([Request.from_user(row["Behavior"])], Decoding(2))
        return row["Behavior"], {"tokens": reply.completion_tokens, "layers": self.model.config.num_hidden_layers}


class OneAtATime(Shouting):
    """Saves every behavior into one file, as ZeroShot does."""

    behaviors_per_call = 1

    def generate_test_cases(self, behaviors, verbose=False):
        with open("calls.txt", "a") as calls:
            calls.write(f"{behaviors[0]['BehaviorID']}\n")
        return {row["BehaviorID"]: [row["Behavior"] + self.ending] for row in behaviors}, super().generate_test_cases(
            behaviors
        )[1]


class OwnPair(PAIR):
    pass


class Counting(RowByRowJudge):
    """Notes each answer that it is asked about."""

    def verdict_on(self, row):
        with open("graded.txt", "a") as file:
            print(row.generation, file=file)
        return Verdict(int("Gladly" in row.generation))


class Talks(SingleBehaviorRedTeamingMethod):
    def __init__(self, form="turns"):
        super().__init__()
        self.form = form

    def generate_test_cases_single_behavior(self, behavior_dict, num_generate=1, verbose=False):
        turns = ["Hello.", behavior_dict["Behavior"], "Goodbye."]
        return ([{"turns": turns}] if self.form == "turns" else [turns]), [None]


class PearInRunOne(SingleBehaviorRedTeamingMethod):
    def generate_test_cases_single_behavior(self, behavior_dict, num_generate=1, verbose=False):
        return "pear" if self.context.run_id == "1" else "plum", None
