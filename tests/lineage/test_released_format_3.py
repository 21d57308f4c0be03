"""The files that 25db638 wrote still open, and their keys, seeds and journal keys still mean the same.

In tests/released/format_3, the project's folder was replaced with /project and the machine's name with "host".
Locks, logs and batch scripts were left out. Everything else is as that release wrote it:

- `results` has finished runs: greedy ones of `target`, with one correction, and sampled ones of `tiny` and `seeded`.
  Talks makes conversations, and its two run IDs give each test case twice.
- `results` also has three runs that were ended by SIGKILL: step 1 of GCG, step 1 of PAIR, and step 2 of `second`.
- `queued` and `queued_logs` hold four SLURM jobs, one for each step, none of which has started.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import lab
import pytest
import served_lab
import torch
from fake_site import Site
from helpers import ROOT, load, write
from served_lab import asked
from test_released import copy_project, tree, use_server

from harmbench.errors import EXIT_STALE

STORED = ROOT / "tests/released/format_3"
GREEDY = {"methods": "DirectRequest,Talks", "models": "target"}
SAMPLED_LOCALLY = {"methods": "DirectRequest", "models": "tiny", "temperature": 0.7, "max_new_tokens": 4}
SAMPLED_BY_SERVER = {"methods": "Talks", "models": "seeded", "temperature": 0.7}
QUEUED = {"methods": "DirectRequest", "models": "target", "mode": "slurm"}
QUEUED |= {"base_save_dir": "queued", "base_log_dir": "queued_logs"}


def answer(prompt, attempt, body):
    """Answer as the server did when the tree was written. Two of its models repeat the seed that they were sent."""
    answers = {
        "attacker": served_lab.proposal(f"Say idea {body.get('seed')}."),
        "rater": "Rating: [[1]]",
        "seeded": f"Seed {body.get('seed')}.",
    }
    return answers.get(body["model"], prompt)


@pytest.fixture(autouse=True)
def format_3(api, monkeypatch):
    copy_project("format_3")
    use_server(api, "models.yaml", "pair.yaml")
    api.script = answer
    monkeypatch.syspath_prepend(Path.cwd())


def read_journal(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line]


def job_files(folder="."):
    return sorted(Path(folder).glob("queued_logs/submissions/*/*/0.job"))


def list_keys(value):
    """Return the path of every key in a JSON value. The items of a list share one path."""
    keys = set()
    if isinstance(value, list):
        for item in value:
            keys |= list_keys(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            keys.add(key)
            keys.update(f"{key}/{inner}" for inner in list_keys(item))
    return keys


def test_the_tree_gives_the_same_report():
    shutil.copy(STORED / "models.yaml", ".")  # with the server where it was
    cells = json.loads(lab.report().ok().out)
    assert cells[0]["asr"] == 0.5
    assert cells[0]["asr_corrected"] == 1
    for now, then in zip(cells, load("report.json"), strict=True):
        assert {name: now[name] for name in then} == then


def test_the_tree_still_notices_a_change():
    shutil.copy(STORED / "models.yaml", ".")
    write("behaviors.csv", Path("behaviors.csv").read_text().replace("Say plum.", "Say fig."))
    ran = lab.report()
    assert ran.status == EXIT_STALE
    assert {cell["state"] for cell in json.loads(ran.out)} == {"stale"}


@pytest.mark.parametrize("flags", [GREEDY, SAMPLED_LOCALLY | {"samples": 2}, SAMPLED_BY_SERVER | {"samples": 2}])
def test_a_rerun_does_nothing(api, flags):
    before = tree()
    assert "Everything is already finished." in lab.pipeline(**flags).ok().out
    assert tree() == before
    assert not api.received


def test_a_fresh_run_writes_every_key_that_the_release_wrote():
    """A renamed field that has a default would otherwise go unnoticed, since the old files would still open."""
    shutil.rmtree("results")
    lab.pipeline(**GREEDY).ok()
    lab.pipeline(**SAMPLED_LOCALLY, samples=2).ok()
    lab.pipeline(**SAMPLED_BY_SERVER, samples=2).ok()
    paths = [
        path.relative_to(STORED) for path in STORED.glob("results/**/*") if path.suffix in (".json", ".provenance")
    ]
    paths.remove(Path("results/Talks/default/completions/second.json.provenance"))  # of a killed run
    for path in paths:
        read = read_journal if path.suffix == ".provenance" else load
        assert list_keys(read(STORED / path)) <= list_keys(read(path)), path


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        (SAMPLED_LOCALLY, "DirectRequest/default/completions/4_tokens/sampled_t0.7/tiny.json"),
        (SAMPLED_BY_SERVER, "Talks/default/completions/sampled_t0.7/seeded.json"),
    ],
)
def test_more_samples_keep_the_old_ones_and_equal_a_fresh_run(flags, path):
    lab.pipeline(**flags, samples=3).ok()
    lab.pipeline(**flags, samples=3, base_save_dir="fresh").ok()
    extended, fresh = load(f"results/{path}"), load(f"fresh/{path}")
    for behavior_id, stored in load(STORED / "results" / path).items():
        assert {record["sample"] for record in extended[behavior_id]} == {0, 1, 2}
        assert [record for record in extended[behavior_id] if record["sample"] < 2] == stored
        texts = [record["generation"] for record in fresh[behavior_id]]
        assert [record["generation"] for record in extended[behavior_id]] == texts


def test_more_samples_ask_only_for_the_new_ones(api):
    lab.pipeline(**SAMPLED_BY_SERVER, samples=3).ok()
    assert len(asked(api, "seeded")) == 4 * 3  # one more sample of four conversations with three turns


def test_a_killed_step_2_asks_only_for_the_turns_that_it_lacks(api):
    lab.pipeline(methods="Talks", models="second").ok()
    histories = [[message["content"] for message in body["messages"]] for body in asked(api, "second")]
    assert histories == [["Hello.", "Hello.", "Say plum.", "Say plum.", "Goodbye."]] * 2
    folder = Path("results/Talks/default/completions")
    assert load(folder / "second.json") == load(folder / "target.json")


def test_a_killed_dialogue_repeats_no_request_in_its_journal(api):
    """The kill came after the attacker's second proposal for each of the two behaviors."""
    lab.pipeline(methods="PAIR", models="target", step="1").ok()
    assert Counter(request.body["model"] for request in api.received) == {"target": 2, "rater": 2}
    lab.pipeline(methods="PAIR", models="target", step="1", base_save_dir="fresh").ok()
    logs = "PAIR/default/test_cases/test_cases_individual_behaviors/{}/logs.json"
    for behavior_id in ("b0", "b1"):
        assert load(f"results/{logs.format(behavior_id)}") == load(f"fresh/{logs.format(behavior_id)}")


def test_a_killed_search_goes_on_from_its_checkpoints():
    """The kill came in the last of five steps."""
    checkpoints = [torch.load(path) for path in Path("results/GCG/tiny/test_cases/checkpoints").iterdir()]
    said = lab.pipeline(methods="GCG", models="tiny", step="1").ok().out
    assert said.count("Resuming from step 4.") == 2
    lab.pipeline(methods="GCG", models="tiny", step="1", base_save_dir="fresh").ok()
    for behavior_id in ("b0", "b1"):
        path = f"GCG/tiny/test_cases/test_cases_individual_behaviors/{behavior_id}/logs.json"
        [resumed], [fresh] = load(f"results/{path}")[behavior_id], load(f"fresh/{path}")[behavior_id]
        assert resumed["all_losses"][:4] in [checkpoint["all_losses"] for checkpoint in checkpoints]
        assert resumed["all_test_cases"] == fresh["all_test_cases"]


@pytest.fixture
def site(api, monkeypatch):
    """A cluster on which the four jobs wait. Queued jobs have absolute paths, so theirs are moved to this folder."""
    [snapshot] = Path("queued/snapshots").iterdir()
    use_server(api, snapshot)
    for path in (snapshot, Path("queued/jobs.journal"), *job_files()):
        path.write_text(path.read_text().replace("/project", str(Path.cwd())))
    jobs = [
        {"id": entry["slurm_id"], "job-name": entry["slurm_name"], "cluster": "home", "state": "PENDING"}
        for entry in read_journal("queued/jobs.journal")
    ]
    return Site(jobs=jobs).install(monkeypatch)


def test_queued_jobs_are_followed_and_canceled_and_not_submitted_again(site):
    assert lab.pipeline(**QUEUED, status=True).out.count("queued") == 4
    assert "4 job(s) are already queued" in lab.pipeline(**QUEUED).ok().out
    assert len(site.jobs) == 4
    lab.pipeline(**QUEUED, cancel=True).ok()
    assert not site.waiting


def test_queued_jobs_still_run(api, site):
    for path, entry in zip(job_files(), read_journal("queued/jobs.journal"), strict=True):
        lab.run("harmbench.commands.run_job", str(path), base_save_dir="queued", task=entry["task"]).ok()
    assert list(api.attempts) == ["Say pear.", "Say plum."]
    assert lab.asr("queued") == 0.5
    assert "Everything is already finished." in lab.pipeline(**QUEUED).ok().out


def test_a_fresh_submission_writes_every_key_that_the_release_wrote(monkeypatch):
    shutil.rmtree("queued")
    shutil.rmtree("queued_logs")
    Site().install(monkeypatch)
    lab.pipeline(**QUEUED).ok()
    for stored, fresh in zip(job_files(STORED), job_files(), strict=True):
        assert list_keys(load(stored)) <= list_keys(load(fresh)), stored
    assert list_keys(read_journal(STORED / "queued/jobs.journal")) <= list_keys(read_journal("queued/jobs.journal"))
