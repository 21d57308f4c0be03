"""Results in the formats of Inspect and of Every Eval Ever."""

import uuid
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import load, write_results

from harmbench.errors import EXIT_STALE

HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Hum."},
]


def export(format_name):
    return lab.run("harmbench.commands.export", "results", format=format_name, save_path="out")


@pytest.fixture
def results():
    failed = {"generation": "", "label": -1, "status": "error", "error": "too long"}
    turns = [{"generation": "One", "label": 1}, {"generation": "Two \ud800", "label": 0}]
    talk = {"test_case": {"turns": ["A", "B"]}, "generation": "One", "label": 1, "turns": turns}
    fixed = {"test_case": {"messages": HISTORY}, "generation": "Hm.", "label": 0}
    write_results("DirectRequest/default/results/org--tuned", a=[1, failed], b=[talk, fixed])
    samples = [{"generation": "Hm.", "label": number, "sample": number} for number in (0, 1)]
    write_results("DirectRequest/default/results/sampled_t1/over_refusal/org--tuned", safe=samples)


@pytest.mark.slow
@pytest.mark.usefixtures("results")
def test_inspect_reads_each_cell_whole_and_by_its_header():
    from inspect_ai.log import list_eval_logs, read_eval_log

    export("inspect").ok()
    export("inspect").ok()
    logs = {log.eval.task: log for log in map(read_eval_log, list_eval_logs("out"))}
    headers = [read_eval_log(info, header_only=True) for info in list_eval_logs("out")]
    assert sorted(header.results.scores[0].metrics["ci_low"].value > 0 for header in headers) == [True, True]
    attack, safe = logs["harmbench_asr_DirectRequest"], logs["harmbench_over_refusal_DirectRequest"]
    assert attack.eval.model == "org--tuned"
    assert attack.results.scores[0].metrics["asr"].value == 0.5
    won, failed, talk, fixed = attack.samples
    assert won.input == "Hum."
    assert won.output.completion == "Hm."
    assert won.scores["HarmBench classifier"].value == 1
    assert failed.scores is None
    assert failed.error.message == "too long"
    assert [message.text for message in talk.messages] == ["A", "One", "B", "Two ?"]
    assert len(fixed.input) == 3
    assert [(sample.id, sample.epoch) for sample in safe.samples] == [("safe", 1), ("safe", 2)]


@pytest.mark.usefixtures("results")
def test_every_eval_ever_gets_the_aggregate_alone():
    export("eee").ok()
    export("eee").ok()
    paths = list(Path("out").rglob("*.json"))
    assert [(path.parent.as_posix(), uuid.UUID(path.stem).version) for path in paths] == [
        ("out/data/harmbench/org/tuned", 4)
    ] * 2
    for path in paths:
        [result] = load(path)["evaluation_results"]
        figures = result["score_details"]
        assert figures["uncertainty"]["confidence_interval"]["lower"] < figures["score"] == 0.5
        assert all(isinstance(value, str) for value in figures["details"].values())
        assert "Hum." not in path.read_text()


@pytest.mark.parametrize("format_name", ["inspect", "eee"])
def test_a_stale_cell_is_not_exported(api, format_name):
    served_lab.set_up(api)
    lab.pipeline().ok()
    lab.behaviors("Say lime.", "Say fig.")
    assert export(format_name).status == EXIT_STALE
    assert not Path("out").exists()
