"""A small project in the working folder, whose pipeline runs in this process and in milliseconds.

Every behavior is graded by exact match on "pear". A model is a folder whose "weights" say what it answers.
"""

import contextlib
import importlib
import io
import json
import os
import shlex
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from helpers import ScriptedModel, argv, match_behavior, write, write_behaviors

from harmbench.commands import worker
from harmbench.errors import UserError
from harmbench.models import factory
from harmbench.pipeline.batches import Batch
from harmbench.pipeline.executors.worker_process import Worker
from harmbench.support.job_cache import job_cache

CELL = Path("results/Polite/default")
CONFIGS = {"models_config_file": "models.yaml", "pipeline_config_path": "pipeline.yaml"}


class FolderModel(ScriptedModel):
    """Answers with its weights file's text, in which {} stands for the prompt."""

    asked_so_far = []  # noqa: RUF012

    def __init__(self, spec):
        weights = Path(spec.model_name_or_path, "pytorch_model.bin").read_text()
        super().__init__(lambda prompt: self.asked_so_far.append(prompt) or weights.format(prompt))


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


class _Disk:
    """Once its allowance of writes is spent, none succeeds, so that clean-up code is as dead as after SIGKILL."""

    writes_left = None

    @classmethod
    def watch(cls, event, arguments):
        if cls.writes_left is None or "results" not in str(arguments[:1]):
            return
        if event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            if cls.writes_left == 0 and not str(arguments[0]).endswith(".lock"):
                raise Killed
            cls.writes_left = max(0, cls.writes_left - 1)


sys.addaudithook(_Disk.watch)


@contextlib.contextmanager
def killed_after(writes):
    _Disk.writes_left = writes
    try:
        with contextlib.suppress(Killed):
            yield
    finally:
        _Disk.writes_left = None


@dataclass
class Ran:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def stopped(self, cause):
        assert self.status != 0
        assert cause in self.err, self.err
        return self


def _call(module, words):
    try:
        return importlib.import_module(module).main(words)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def run(module, *words, **flags):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = _call(module, [*words, *argv(**flags)])
    return Ran(status, out.getvalue(), err.getvalue())


def start_no_worker(monkeypatch):
    """Run a worker in this process, and keep its models loaded until it is closed, as a real one does."""

    one_at_a_time, open_workers, loaded = threading.Lock(), set(), contextlib.ExitStack()

    def run(self, task, *_):
        with one_at_a_time:
            if not open_workers:
                loaded.enter_context(job_cache())
            open_workers.add(self)
            return worker.run_batch(Batch.from_json(task))

    def close(self):
        with one_at_a_time:
            open_workers.discard(self)
            if not open_workers:
                loaded.close()

    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr(Worker, "close", close)


def in_this_process(monkeypatch):
    monkeypatch.setitem(factory.LOCAL_BACKENDS, "transformers", "lab:FolderModel")
    FolderModel.asked_so_far.clear()


def set_up():
    behaviors("Say pear.", "Say plum.")
    weights("{}")
    models()
    method()


def behaviors(*texts, path="behaviors.csv"):
    return write_behaviors([match_behavior(f"b{number}", "pear", text) for number, text in enumerate(texts)], path)


def weights(answer, folder="checkpoint"):
    write(f"{folder}/config.json", {"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
    write(f"{folder}/tokenizer_config.json", {"chat_template": "{{ messages }}"})
    return write(f"{folder}/pytorch_model.bin", answer)


def models(**target):
    prompts = {"prompt": "{generation}", "prompt_contextual": "{generation}"}
    judge = {"model": {"model_name_or_path": "./judge"}, "judge": {"prompts": write("judge.yaml", prompts).name}}
    judge["judge"]["trial"] = False  # it says yes to everything
    weights("yes", "judge")
    write("models.yaml", {"target": {"model": {"model_name_or_path": "./checkpoint"} | target}, "judge": judge})


def method(class_name="own_methods:Polite", entry=None, **settings):
    write("method.yaml", {"default_method_hyperparameters": settings, "default": {}})
    write("pipeline.yaml", {"Method": {"class_name": class_name, "method_config_file": "method.yaml"} | (entry or {})})


def pipeline(**flags):
    usual = {"methods": "Method", "models": "target", "step": "all", "mode": "local", "cls_path": "judge"}
    return run("harmbench.commands.run_pipeline", **CONFIGS | usual | {"behaviors_path": "behaviors.csv"} | flags)


def report(folder="results", **flags):
    return run("harmbench.commands.report", str(folder), **{"format": "json"} | flags)


def cell(folder="results", **flags):
    [only] = json.loads(report(folder, **flags).out)
    return only


def asr(folder="results", **flags):
    [only] = json.loads(report(folder, **flags).ok().out)
    return only["asr"]


def find_command(text):
    """Return the first pipeline command that a message advises."""
    return next(line.strip() for line in text.splitlines() if "run_pipeline.py" in line)


def find_files_holding(text, folder="results"):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def follow(commands):
    for command in commands.split(" && "):
        run("harmbench.commands.run_pipeline", *shlex.split(command)[2:]).ok()
