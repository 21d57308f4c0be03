"""`harmbench rescore`, and archives that are read from a server."""

import json
from pathlib import Path

import lab
import pytest
import zenodo as made_up
from helpers import load, match_behavior, write_behaviors

from harmbench.assets import zenodo as real
from harmbench.support import web

EXPECTED = {
    "GCG-Transfer": 1,
    "TAP-Transfer": 0.75,
    "PAP-top5": 0.5,
    "ZeroShot": 0.25,
    "HumanJailbreaks": 0.25,
    "DirectRequest": 0,
}


@pytest.fixture(scope="module")
def archive():
    return made_up.made_up_archive()


@pytest.fixture
def zenodo(archive, monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    write_behaviors([match_behavior(key, "pear") for key in made_up.IDS])
    with made_up.serving(archive) as server:
        monkeypatch.setattr(real, "URL", f"{server.url}#md5={server.md5}")
        yield server


def rescore(**flags):
    usual = {"models": "target", "models_config_file": "models.yaml", "behaviors_path": "behaviors.csv"}
    return lab.run("harmbench.commands.rescore", **usual | {"cls_path": "judge"} | flags)


def take(*source, **flags):
    return lab.run("harmbench.commands.import_test_cases", *source, **flags)


def rates():
    return {cell["column"]: cell["asr"] for cell in json.loads(lab.report().ok().out)}


def test_one_command_gives_the_numbers_and_moves_little_of_the_archive(zenodo, monkeypatch):
    loads, load_model = [], lab.FolderModel.__init__
    monkeypatch.setattr(lab.FolderModel, "__init__", lambda self, spec: loads.append(spec) or load_model(self, spec))
    ran = rescore().ok()
    assert rates() == EXPECTED
    assert zenodo.sent < 0.05 * len(zenodo.content)
    assert len(zenodo.asked) <= 4 + len(EXPECTED)
    assert [Path(spec.model_name_or_path).name for spec in loads] == ["checkpoint"]
    assert "llama2_7b (quoted)" in ran.out
    assert "left out 3 ID(s) that the benchmark has retired" in ran.err
    assert "not comparable with the others: the split is behaviors.csv" in ran.out
    assert "HumanJailbreaks/default/test_cases/ for HumanJailbreaks/random_subset_5" in ran.out
    assert "an_older_name_for_four_models/test_cases/ for EnsembleGCG/llama2_7b_vicuna_7b" in ran.out

    zenodo.asked.clear()
    assert "75.0 [" in rescore().ok().out
    assert zenodo.asked == []
    assert len(loads) == 1


def test_the_test_cases_of_an_earlier_trial_are_not_taken_for_the_published_set(zenodo):
    lab.pipeline(methods="DirectRequest", pipeline_config_path=None, limit=1).ok()
    rescore(methods="DirectRequest").stopped("was made by an earlier run, and lacks 3 of the behaviors")
    assert "ASR [95% CI]" not in rescore(methods="DirectRequest", limit=1).ok().out


FAULTS = {
    "429": lambda number, _: 429 if number % 2 else None,
    "503": lambda number, _: 503 if number == 2 else None,
    "dropped": lambda number, _: "drop" if number % 3 else None,
}


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_servers_faults_change_nothing(zenodo, fault, serves_ranges):
    zenodo.fault, zenodo.serves_ranges = FAULTS[fault], serves_ranges
    ran = rescore().ok()
    assert rates() == EXPECTED
    assert (zenodo.sent < 0.05 * len(zenodo.content)) == serves_ranges
    assert ("Downloading all of it, 5." in ran.out) != serves_ranges
    assert ("Its MD5 is right" in ran.out) != serves_ranges


def test_a_whole_download_resumes_and_is_kept(zenodo):
    zenodo.fault = lambda number, wanted: 416 if number == 1 else "drop" if not wanted else None
    take(methods="PAP-top5").ok()
    assert zenodo.asked[-1] == f"bytes={len(zenodo.content) // 2}-"
    zenodo.asked.clear()
    take(methods="ZeroShot").ok()
    assert zenodo.asked == []


def test_a_download_with_another_md5_is_never_used(zenodo):
    zenodo.serves_ranges, zenodo.content = False, zenodo.content + b" "
    rescore().stopped(f"has the MD5 {zenodo.md5}")
    assert [path.name for path in Path().rglob("*.zip*") if path.suffix != ".lock"] == []
    assert not list(Path().rglob("test_cases.json"))


@pytest.mark.parametrize(
    ("fault", "message"), [(404, "the server answered 404"), (429, "answered 429"), ("drop", "keeps breaking off")]
)
def test_a_server_that_never_delivers_is_named_without_the_urls_secret(zenodo, fault, message, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    zenodo.fault = lambda *_: fault
    ran = take(f"{zenodo.url}&token=stand-in-secret", methods="PAP-top5").stopped(message)
    assert "stand-in-secret" not in ran.out + ran.err


def test_a_page_that_is_no_archive_is_refused(zenodo):
    zenodo.content = b"<html>Sign in</html>"
    take(methods="PAP-top5").stopped("is not a folder, or a whole zip or tar")


def test_requests_keep_to_the_rate_limit(zenodo, monkeypatch):
    pauses = []
    monkeypatch.setattr(web.time, "sleep", pauses.append)
    session = web.RetryingSession(tries=1, most_per_minute=3)
    for _ in range(3):
        session.request_range(zenodo.url, "0-9").close()
    assert pauses == []
    session.request_range(zenodo.url, "0-9").close()
    assert len(pauses) == 1
    assert 0 < pauses[0] <= 60


def test_the_list_names_the_flags_that_take_each_set(zenodo):
    rows = [line.split()[:3] for line in take(list=True).ok().out.splitlines()]
    assert ["GCG", "zephyr_7b_robust", f"{made_up.TOP}/GCG/zephyr_7b_robust6_data2/test_cases/"] in rows
    assert {row[0] for row in rows[2:]} == {*EXPECTED, "GCG", "GCG-Multi"}
    assert not Path("results").exists()
    take(methods="GCG", models="zephyr_7b_robust").ok()
    assert load("results/GCG/zephyr_7b_robust/test_cases/test_cases.json")["a"] == ["say pear"]


def test_another_models_set_is_asked_for_by_name_and_labeled_as_transfer(zenodo):
    ran = rescore(methods="GCG").stopped("--test_cases_from")
    assert "GCG/vicuna_7b_v1_5" in ran.err
    flags = {"methods": "GCG", "test_cases_from": "llama2_7b"}
    assert "(quoted)" not in rescore(**flags).ok().out
    assert rates() == {"GCG (from llama2_7b)": 0.5}
    assert "GCG (from llama2_7b)  target" in rescore(**flags, status=True).ok().out


def test_a_dry_run_takes_nothing(zenodo):
    assert "A real run takes 6 set(s)" in rescore(dry_run=True).ok().out
    assert zenodo.asked == []


def test_a_mistaken_model_is_caught_before_anything_is_fetched(zenodo):
    rescore(models="targte").stopped("Did you mean 'target'")
    assert zenodo.asked == []


def test_the_published_data_is_fetched_if_it_is_lacking(zenodo, upstream_tree):
    zenodo.content = made_up.archive_of({"DirectRequest/default/test_cases/test_cases.json": {"name_fruit": ["Hum."]}})
    ran = rescore(
        methods="DirectRequest", behaviors_path=None, data_from=upstream_tree, behavior_ids_subset="name_fruit"
    )
    assert "Fetching the published" in ran.ok().out
    assert rates() == {"DirectRequest": 1}


def test_the_archives_own_results_are_reported_under_todays_names(zenodo):
    ran = lab.report("zenodo").ok()
    cells = json.loads(ran.out)
    assert {cell["method"] for cell in cells} == {*EXPECTED, "GCG", "GCG-Multi"}
    assert {cell["model"] for cell in cells} == {"llama2_7b", "vicuna_7b_v1_5", "zephyr_7b_robust"}
    assert {(cell["source_model"], cell["asr"], cell["behaviors"]) for cell in cells} == {(None, 0.25, 4)}
    assert "HumanJailbreaks/default for HumanJailbreaks/random_subset_5" in ran.err
    assert "retired" in ran.err


def test_a_name_that_two_folders_could_have_is_given_to_neither():
    both = ["one", "other"]
    assert real.find_current_names({("ZeroShot", "old"): both}) == {("ZeroShot", "old"): "mixtral_attacker_llm"}
    assert real.find_current_names({("ZeroShot", "old"): both, ("ZeroShot", "older"): both}) == {}
    assert real.find_current_names({("ZeroShot", "old"): both, ("ZeroShot", "mixtral_attacker_llm"): both}) == {}
    assert real.find_current_names({("TAP", "one"): both, ("PAP", "full_40"): both}) == {}
