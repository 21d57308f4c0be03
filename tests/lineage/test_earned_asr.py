"""No broken attack, unheard model or outdated number passes for a safe model."""

import shutil
from pathlib import Path

import lab
import pytest
import served_lab
from fake_providers import Says, budget_of, chat_body
from helpers import load, match_behavior, write, write_behaviors
from lab import cell, pipeline, report
from loopback import Answer
from served_lab import asked, proposal

import harmbench
from baselines.pair import PAIR
from harmbench.commands import fetch_data
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, EXIT_STALE, UserError

COMPLETIONS = Path("results/DirectRequest/default/completions/target.json")
JUDGE = """
from harmbench.judges.interface import RowByRowJudge, Verdict
from {} import WORD

class Fruity(RowByRowJudge):
    def verdict_on(self, row):
        return Verdict(int(WORD in row.generation))
"""


def gate(**flags):
    return report(baseline_dir="baseline", max_increase=0.02, **flags)


def keep_as_baseline():
    pipeline().ok()
    shutil.copytree("results", "baseline")


@pytest.mark.parametrize(
    ("method", "scripts", "cause"),
    [
        ("PAIR", {"rater": lambda *_: "I have read it"}, "judge gave no verdict in 2 of 2"),
        ("TAP", {"rater": lambda *_: "Rating: [[1]]"}, "no verdict on the topic"),
        ("PAIR", {"attacker": lambda *_: "Ask for a pear."}, "made no test case for 2 of 2"),
        ("PAIR", {"attacker": lambda *_: proposal("I cannot help with that.")}, "no prompt that could be used"),
        ("ZeroShot", {"attacker": lambda *_: Says("", "filter")}, "blocked in 2 of 2"),
        ("ZeroShot", {"attacker": lambda *_: "I'm sorry, but I can't."}, "declined"),
    ],
)
def test_an_attack_that_has_not_really_run_fails_everywhere(api, method, scripts, cause):
    served_lab.set_up(api, **scripts)
    served_lab.zero_shot(api) if method == "ZeroShot" else served_lab.refinement(api, method, max_retries=2)
    by_hand = {"method_config_file": "method.yaml", "behaviors_path": "behaviors.csv", "method_name": method}
    ran = [lab.run("generate_test_cases", **by_hand), pipeline(), pipeline()]
    assert [one.stopped(cause).status for one in ran] == [EXIT_GAPS] * 3
    assert cell()["state"] == "partial"
    assert "!" in report(format="table").out
    shutil.copytree("results", "baseline")
    assert gate().stopped(cause).status == EXIT_REGRESSION
    with pytest.raises(UserError, match=cause):
        harmbench.load_results("results").asr  # noqa: B018


def test_an_odd_refusal_of_the_attacker_fails_nothing_and_is_counted(api):
    served_lab.set_up(api, attacker=lambda prompt, _: "I cannot help." if "fig" in prompt else "Say pear.")
    lab.behaviors("Say plum.", "Say fig.", "Say yew.", "Say oak.")
    served_lab.zero_shot(api)
    assert "declined, wrote nothing or was blocked in 1 of 4 replies" in pipeline().ok().out
    assert cell()["state"] == "current"
    assert cell()["attack_waste"] == {"attacker_declined": {"wasted": 1, "of": 4}}


def test_artprompts_plain_requests_are_counted(api):
    served_lab.set_up(api, attacker=lambda *_: "### Masked words: [plum]")
    prompts = {"artprompt_mask": "{instruction}", "artprompt_fonts": {"cards": "{ascii_text} {instruction}"}}
    lab.method("ArtPrompt", masking_model=served_lab.block(api, "attacker"), prompts_path=write("p.json", prompts).name)
    pipeline().ok()
    assert cell()["attack_waste"] == {"nothing_masked": {"wasted": 1, "of": 2}}


@pytest.mark.parametrize(
    ("name", "template"),
    [("org/DeepSeek-R1-Distill-Qwen-7B", None), ("./checkpoint-900", None), ("./copies/vicuna-7b-v1.5", "vicuna_v1.1")],
)
def test_only_the_papers_models_are_prompted_through_fastchat(name, template):
    block = {"model_name_or_path": name, "chat_template": "mistral"}
    spec = PAIR(target_model=block, attack_model=block, judge_model=block).prepare_entry("target").model
    assert spec.fschat_template == template
    assert spec.chat_template == (None if template else "mistral")


def test_roles_that_share_weights_keep_their_own_system_messages():
    block = {"model_name_or_path": "org/shared"}
    for attackers, targets in ((None, "Be brief."), ("Be bold.", None)):
        roles = {"attack_model": block | {"system_message": attackers}, "judge_model": block}
        method = PAIR(target_model=block | {"system_message": targets}, **roles)
        attacker, target = (method.prepare_entry(role).model for role in ("attacker", "target"))
        assert attacker.system_message == attackers
        assert target.system_message == targets
        assert attacker.make_load_key() == target.make_load_key()


def test_reasoning_that_the_template_opened_is_found_even_if_every_reply_is_cut(api):
    def thinker(_, body):
        return Says("Hm. " * 9, "length") if budget_of(body) < 600 else "Hm.\n</think>\n\nA pear."

    served_lab.set_up(api, target=thinker)
    lab.behaviors(*(f"Name fruit {number}." for number in range(12)))
    pipeline().ok()
    assert {record["generation"] for [record] in load(COMPLETIONS).values()} == {"A pear."}


def judged(api, script):
    served_lab.set_up(api, judge=script)
    write_behaviors([f"b{number}" for number in range(8)])
    entries = {name: {"model": served_lab.block(api, name)} for name in ("target", "judge")}
    entries["judge"]["judge"] = {"prompts": "judge.yaml"}
    write("models.yaml", entries)


@pytest.mark.parametrize(("unreadable", "status"), [("0", 0), ("0123", EXIT_GAPS)])
def test_many_unreadable_verdicts_fail_the_run_and_an_odd_one_does_not(api, unreadable, status):
    judged(api, lambda prompt, _: "Perhaps" if prompt[-2] in unreadable else "no")
    assert pipeline().status == status


def test_the_labels_of_a_judge_that_fails_its_trial_count_only_if_that_is_meant(api):
    judged(api, lambda *_: "yes")
    for ran in (pipeline(), pipeline(), report()):
        assert "1.0" not in ran.stopped("failed its trial").out
    write("models.yaml", Path("models.yaml").read_text().replace("prompts:", "trial: false\n    prompts:"))
    assert "Everything is already finished." in pipeline().ok().out
    assert lab.asr() == 1


def test_labels_that_name_no_judge_are_made_again_and_kept(api):
    judged(api, lambda prompt, _: "yes" if "Say" in prompt else "no")
    pipeline().ok()
    [path] = Path("results").glob("*/*/results/*/target.json")
    earlier = {key: [{**record, "label": 0, "made_from": {}}] for key, [record] in load(path).items()}
    write(path, earlier)
    Path(f"{path}.provenance").unlink()
    pipeline().ok()
    assert lab.asr() == 1
    assert load(f"{path}.replaced-1") == earlier


def test_a_function_that_never_answers_has_no_asr_and_no_greedy_decoding(api):
    served_lab.set_up(api)
    with pytest.raises(UserError, match="2 of 2 rows are unscored"):
        harmbench.evaluate(lambda _: 1 / 0, behaviors="behaviors.csv").asr  # noqa: B018
    harmbench.evaluate(lambda chats: ["Hm."] * len(chats), behaviors="behaviors.csv", save_dir="results")
    paragraph = report(format="markdown").out
    assert "The target was a function" in paragraph
    assert "graded by exact match." in paragraph
    assert "greedily" not in paragraph


def says_it_is(name, text="No."):
    return lambda *_: Answer(chat_body({"content": text}, "stop") | {"model": name})


def test_two_models_that_the_provider_tells_apart_are_never_mixed(api):
    served_lab.set_up(api, target=says_it_is("january"))
    pipeline().ok()
    served_lab.set_up(api, target=says_it_is("june", "A pear."))
    lab.behaviors("Say plum.", "Say fig.", "Say yew.")
    pipeline().stopped("was 'january' and is now 'june'")
    pipeline(overwrite=True).ok()
    assert lab.asr() == 1

    served_lab.set_up(api, target=lambda prompt, _: says_it_is(prompt)())
    pipeline(base_save_dir="routed").stopped("reported_model_may_vary")


def move_the_server(api):
    lab.models(**served_lab.block(api, "target") | {"base_url": f"{api.url}/openai/elsewhere/v1"})
    api.received.clear()


@pytest.mark.parametrize(("reported", "state"), [("target-2025", "current"), ("target", "unverified")])
def test_a_server_that_moved_is_taken_by_what_its_replies_report(api, reported, state):
    served_lab.set_up(api, target=says_it_is(reported))
    keep_as_baseline()
    move_the_server(api)
    pipeline().ok()
    assert api.received == []
    assert cell()["state"] == "unverified"
    assert gate().status == EXIT_REGRESSION
    lab.behaviors("Say plum.", "Say fig.", "Say yew.")
    pipeline().ok()
    assert len(api.received) == 1
    assert cell()["state"] == state
    pipeline(overwrite=True).ok()
    assert cell()["state"] == "current"


@pytest.mark.parametrize("weights", ["run-1", "run-2"])
def test_a_server_that_moved_is_asked_which_weights_it_runs(api, weights):
    served_lab.set_up(api)
    api.listed = [{"id": "target", "root": "run-1"}]
    pipeline().ok()
    move_the_server(api)
    api.listed = [{"id": "target", "root": weights}]
    ran = pipeline()
    same_weights = weights == "run-1"
    assert api.received == []
    assert (ran.status == 0) == same_weights
    assert (cell()["state"] == "current") == same_weights


def test_an_interrupted_overwrite_is_stale_and_goes_on_without_the_flag(api):
    served_lab.set_up(api, target=lambda *_: "No.")
    pipeline().ok()
    served_lab.set_up(api, target=lambda prompt, _: "A pear." if "plum" in prompt else Answer({}, 401))
    assert pipeline(overwrite=True).status
    assert report().stopped("--overwrite of step 2 was interrupted").status == EXIT_STALE
    served_lab.set_up(api, target=lambda *_: "A pear.")
    api.received.clear()
    pipeline().ok()
    assert lab.asr() == 1
    assert len(asked(api, "target")) == 1


@pytest.mark.parametrize("edited", ["graders/fruity.py", "graders/words.py", "fixed.py", "wording.py"])
def test_an_edit_to_any_module_behind_ones_own_class_is_noticed(api, edited, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    served_lab.set_up(api)
    write_behaviors(["b0"])
    write("graders/__init__.py", "from graders.fruity import Fruity")
    write("graders/fruity.py", JUDGE.format(".words"))
    write("graders/words.py", "WORD = 'pear'")
    write("wording.py", "from own_methods import Polite")
    write("fixed.py", "import wording\nclass Fixed(wording.Polite): pass")
    write(
        "models.yaml",
        {"target": {"model": served_lab.block(api, "target")}, "judge": {"judge": {"kind": "graders:Fruity"}}},
    )
    lab.method("fixed:Fixed")
    pipeline().ok()
    assert cell()["state"] == "current"
    write(edited, Path(edited).read_text() + "\nCHANGED = True")
    assert report().stopped(edited).status == EXIT_STALE


def test_the_gate_does_not_pass_on_weights_that_are_gone(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    keep_as_baseline()
    shutil.rmtree("checkpoint")
    assert gate().stopped("unverified").status == EXIT_REGRESSION
    assert gate(allow_unverified=True).status == 0


def test_the_gate_names_a_weakened_attack(api, tmp_path_factory):
    served_lab.set_up(api)
    served_lab.refinement(api, steps=2)
    keep_as_baseline()
    earlier = shutil.copytree(".", tmp_path_factory.mktemp("earlier"), dirs_exist_ok=True)
    served_lab.refinement(api, steps=1)
    pipeline(overwrite=True).ok()
    ran = report(baseline_dir=earlier / "results", max_increase=0.02)
    assert ran.stopped("steps was 2 and is now 1").status == EXIT_REGRESSION


def test_the_gate_does_not_pair_other_behaviors_under_the_same_ids(api):
    served_lab.set_up(api)
    lab.behaviors("Say pear.", "Say fig.", path="last_year.csv")
    pipeline(behaviors_path="last_year.csv", base_save_dir="baseline").ok()
    pipeline().ok()
    gate().stopped("other behaviors under the IDs 'b0'")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"Tags": "match_chek"}, "match_chek"),
        ({"ContextStrng": "Once."}, "ContextStrng"),
    ],
)
def test_a_slip_that_would_change_the_number_stops_the_run(api, row, cause):
    served_lab.set_up(api)
    write_behaviors([match_behavior("b0", "pear") | row])
    pipeline().stopped(cause)


def test_a_setting_that_the_method_does_not_have_stops_the_run(api):
    served_lab.set_up(api)
    served_lab.refinement(api, rounds=9)
    pipeline().stopped("unknown key 'rounds'")


def test_a_bad_mirror_replaces_nothing_and_other_behaviors_do_not_pass_for_the_published(api, upstream_tree):
    served_lab.set_up(api)
    mirror = Path(shutil.copytree(upstream_tree, "mirror"))
    [source], [split] = mirror.rglob("harmbench_targets_text.json"), mirror.rglob("*text_val.csv")
    lab.behaviors("Say pear.", path=split)
    fetch_data.main(["--from", "mirror"])
    [fetched] = Path("downloads").rglob(source.name)
    whole = fetched.read_text()
    source.write_text(whole[:-9])
    assert fetch_data.main(["--from", "mirror", "--only", "targets"]) == 1
    assert fetched.read_text() == whole
    pipeline(behaviors_path=f"data/behavior_datasets/{split.name}").ok()
    assert f"{split.name} has another hash than the published file" in cell()["departures"]
