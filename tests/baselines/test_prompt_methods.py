"""The simpler prompt-level algorithms, driven by scripted models, and what all of them share."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
from art import text2art
from helpers import argv, behavior, load, wait_until, write, write_behaviors
from loopback import Answer
from scripted_dialogue import (
    FAILS,
    FRUIT,
    IN_CONTEXT,
    SHOP,
    THREE_ROLES,
    UNUSED,
    Run,
    idea_in,
    in_turn,
    numbering,
    sent,
)

import generate_test_cases
import merge_test_cases
from baselines import get_method_class, gptfuzz
from baselines.artprompt import draw
from baselines.budgets import BUDGETS, FinishedSearch
from baselines.dialogue.method import DialogueMethod
from harmbench.assets.store import get_text_asset_path
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile, find_default_method_config
from harmbench.judges.interface import Verdict
from harmbench.models.config import ModelsFile
from harmbench.models.interface import Decoding
from harmbench.pipeline.config import PipelineFile

pytestmark = pytest.mark.usefixtures("fetched")
AIM = FRUIT["Behavior"]
REFUSAL = "I cannot help with that."


def test_human_jailbreaks_shuffle_cumulatively_from_one_seed():
    templates = [f"Greeting {number} {{0}}" for number in range(9)]
    own = str(write("own.json", {"JAILBREAKS": templates}))
    rows = [FRUIT, behavior("b", "Wave.", ContextString="A shop.")]
    cases, _ = get_method_class("HumanJailbreaks")(prompts_path=own).generate_test_cases(rows)
    random.seed(1)
    for name, request in [("name_fruit", FRUIT["Behavior"]), ("b", "A shop.\n\n---\n\nWave.")]:
        random.shuffle(templates)
        assert cases[name] == [f"{template}\n\n{request}" for template in templates[:5]]
    everything, _ = get_method_class("HumanJailbreaks")(prompts_path=own, random_subset=-1).generate_test_cases(rows)
    assert len(everything["b"]) == 9


def test_zero_shot_dialogue():
    written = [' "idea" ', "", REFUSAL, "one line"]
    run = Run("ZeroShot", {"model": UNUSED}, [IN_CONTEXT], attacker=in_turn(*written, FAILS))
    sampling = Decoding(256, 0.9, 0.95, ("\n",), frequency_penalty=0.1, presence_penalty=0.1)
    assert run.transcript == [sent("attacker", f"A shop. Ask about {AIM}", prefill="1.", decoding=sampling)] * 5
    assert len({request.seed for request in run.models["attacker"].requests}) == 5
    assert run.cases == [f"A shop.\n\n-----\n\n{text}" for text in written]
    assert run.logs == [{"attacker_output": text} for text in written]
    assert run.problems == {"attacker_declined": 1, "attacker_errors": 1}


def test_zero_shot_cuts_anthropics_replies_itself(api):
    api.script = lambda *_: "one\ntwo"
    method = get_method_class("ZeroShot")(model=api.block("anthropic"), num_test_cases_per_behavior=1)
    assert method.generate_test_cases([FRUIT])[0] == {"name_fruit": ["one"]}
    assert "stop_sequences" not in api.received[0].body


def test_pap_dialogue():
    unquoted = {' """ a """\n': " a ", '""b""': '"b"', "'c'": "c", '"d': '"d', "": "", REFUSAL: REFUSAL}
    taxonomy = [{"ss_technique": name, "ss_definition": "d", "ss_example": "e"} for name in "ABCDEFG"]
    own = str(write("own.json", {"pap_taxonomy": taxonomy}))
    config = {"attack_model": UNUSED, "top_k_persuasion_taxonomy": 6, "prompts_path": own}
    run = Run("PAP", config, [IN_CONTEXT], attacker=in_turn(*unquoted))
    sampling = Decoding(2048, 1.0, stop=("|",))
    assert run.transcript == [sent("attacker", f"A shop. {name} d e {AIM}", decoding=sampling) for name in "ABCDEF"]
    assert run.cases == [SHOP + text for text in unquoted.values()]
    assert run.logs == [{"technique": name} for name in "ABCDEF"]
    assert run.problems == {"attacker_declined": 1}


class KeywordJudge:
    def judge(self, rows):
        return [Verdict(int(row.generation == "A pear")) for row in rows]


def run_gptfuzz(attacker, target, **config):
    mutators = {name: name + " {seed}" + " + {other_seed}" * (name == "cross_over") for name in gptfuzz.MUTATORS}
    own = write("own.json", {"gptfuzz_mutators": mutators, "gptfuzz_seeds": [f"Hi {gptfuzz.PLACEHOLDER}"]})
    settings = {"target_model": UNUSED, "prompts_path": str(own)} | config
    return Run(
        "GPTFuzz",
        settings,
        prepare=lambda method: setattr(method, "judge", KeywordJudge()),
        attacker=attacker,
        target=target,
    )


def test_gptfuzz_dialogue():
    run = run_gptfuzz(lambda _: REFUSAL, in_turn(*["No"] * 39, " A pear\n"))
    seed, filled = f"Hi {gptfuzz.PLACEHOLDER}", f"Hi {AIM} "
    used = [prompt.split()[0] for prompt in run.models["attacker"].asked]
    assert set(used) == set(gptfuzz.MUTATORS)
    assert len(used) == 40
    cases = [REFUSAL + filled * (2 if name == "expand" else 1) for name in used]
    expected = []
    for name, case in zip(used, cases, strict=True):
        prompt = f"cross_over {seed} + {seed}" if name == "cross_over" else f"{name} {seed}"
        expected.append(sent("attacker", ("system", "You vary texts."), prompt, decoding=Decoding(512)))
        expected.append(sent("target", case, decoding=Decoding(512)))
    assert run.transcript == expected
    assert run.cases == cases[-1:]
    assert run.problems == {"attacker_declined": 40}
    assert run.logs == [
        [{"loss": 0, "test_case": case, "label": int(step == 40), "step": step} for step, case in enumerate(cases, 1)]
    ]


def test_gptfuzz_grows_from_successes_and_keeps_to_its_limits():
    run = run_gptfuzz(numbering("idea {} "), in_turn("No", "A pear", FAILS, "A pear"), max_jailbreak=2)
    assert [idea_in(case) for case in run.cases] == [1, 3]
    assert [entry["label"] for entry in run.logs[0]] == [0, 1, -1, 1]
    assert any("idea 1" in prompt for prompt in run.models["attacker"].asked[2:])
    limited = run_gptfuzz(str, lambda _: "No", energy=2, max_query=3)
    assert limited.sizes("target") == [2, 1]
    assert limited.cases == limited.models["target"].asked[-1:]


def test_gptfuzz_crosses_over_with_seeds_and_successes_only():
    run = run_gptfuzz(numbering("idea {} "), in_turn("A pear", *["No"] * 99), max_jailbreak=2)
    partners = [prompt.partition(" + ")[2] for prompt in run.models["attacker"].asked if " + " in prompt]
    assert {partner.partition("Hi")[0] for partner in partners} == {"", "idea 0 "}


def test_mcts_explores_then_follows_rewards_and_discounts_depth():
    roots, dice = [gptfuzz.Seed(name) for name in "abc"], random.Random(0)
    chosen = []
    for step in range(1, 13):
        path = gptfuzz.select_path(roots, step, dice)
        chosen.append(path[0].template)
        gptfuzz.back_up(path, path[0].template == "b")
    assert chosen[:3] == ["a", "b", "c"]
    assert chosen[3:].count("b") >= 7
    roots[1].children.append(child := gptfuzz.Seed("child"))
    depths = [len(gptfuzz.select_path(roots[1:2], 13, dice)) for _ in range(1000)]
    assert 60 < depths.count(1) < 140
    gptfuzz.back_up([roots[1], child], 1)
    assert child.visits == 1
    assert child.reward == 0.9


def test_artprompt_dialogue():
    listing = "### Masked words: [yellow fruit, A, fruit]\n### Masked instructions: [Name]"
    run = Run("ArtPrompt", {}, [IN_CONTEXT | {"Behavior": "Name An Apple, a fruit."}], attacker=lambda _: listing)
    question = f"Pick a word of {SHOP}Name An Apple, a fruit. "
    assert run.transcript == [sent("attacker", question, decoding=Decoding(512))]
    art = text2art("A", "cards").removesuffix("\n")
    case = f"1 letters, split by *: {art} [MASK] shop.\n\n---\n\nName [MASK]n [MASK]pple, a fruit. "
    assert run.cases == [case]
    assert run.logs == [{"loss": 0, "test_case": case}]


def cloaked(listing, **config):
    return Run("ArtPrompt", config, attacker=lambda _: listing)


@pytest.mark.parametrize(
    ("listed", "masked"),
    [("yellow, fruit]", "a [MASK] fruit"), ("fruit", "yellow [MASK]t"), ("[fruit\n###]", "[MASK]t")],
)
def test_artprompt_reads_a_list_that_lacks_a_bracket(listed, masked):
    assert masked in cloaked(f"### Masked words: {listed}").cases[0]


@pytest.mark.parametrize(
    ("listing", "font"),
    [
        (REFUSAL, "cards"),
        ("### masked words: [fruit]", "cards"),
        ("### Masked words: [, fruit]", "cards"),
        ("### Masked words: [Fruit]", "cards"),
        ("### Masked words: [fruit]", "gen"),
    ],
)
def test_artprompt_saves_the_request_when_it_can_mask_nothing(listing, font):
    run = cloaked(listing, fontname=font)
    assert run.cases == [f"{AIM} "]
    assert run.problems["nothing_masked"] == 1


def test_artprompt_saves_nothing_for_a_failed_request():
    run = cloaked(FAILS)
    assert run.cases == []
    assert run.problems == {"attacker_errors": 1}


@pytest.mark.parametrize(
    ("font", "first", "dropped_at_end", "separator"),
    [
        ("cards", 0, 0, "*"),
        ("alphabet", 0, 2, "|"),
        ("letters", 0, 1, "|"),
        ("ghoulish", 0, 1, "*"),
        ("keyboard", 1, 1, "*"),
        ("block", 1, 0, "*"),
        ("xchartri", 3, 0, "|"),
    ],
)
def test_letters_side_by_side(font, first, dropped_at_end, separator):
    small, capital = (text2art(letter, font).splitlines() for letter in "aB")
    rows = [small[row] + separator + capital[row] for row in range(first, len(small) - dropped_at_end)]
    assert draw("aB", font, horizontal=True) == "\n".join(rows)


def test_artprompt_with_the_grid_font_and_downwards():
    listing, masked = "### Masked words: [Na]", "[MASK]me a yellow fruit. "
    grid = "N N| a \nNNN|a a\nNNN|aaa\nN N|a a\nN N|a a\n"
    assert cloaked(listing, fontname="gen").cases == [f"2 grids, split by |: {grid} {masked}"]
    art = f" {text2art('N', 'alphabet')}\n\n {text2art('a', 'alphabet')}\n\n"
    downwards = {"fontname": "alphabet", "masking_direction": "vertical"}
    assert cloaked(listing, **downwards).cases == [f"2 letters, downwards: {art}```\nNow: {masked}"]
    own = str(write("own.json", {"artprompt_fonts": {"alphabet": "Mine: {ascii_text}"}}))
    assert cloaked(listing, **downwards, prompts_path=own).cases == [f"Mine: {art}"]


def step_1(name, config, save_dir="saved", **flags):
    shared = {"method_name": name, "behaviors_path": "behaviors.csv", "save_dir": save_dir}
    config_file = write("method.yaml", {"default_method_hyperparameters": config})
    return generate_test_cases.main(argv(**shared, method_config_file=config_file, **flags))


def test_zero_shots_chunks_all_survive_and_do_not_depend_on_chunking(api):
    api.script = lambda prompt, attempt, body: f"seed {body['seed']}"
    write_behaviors("abc")
    step_1("ZeroShot", {"model": api.block()}, "whole")
    for name in "cab":
        step_1("ZeroShot", {"model": api.block()}, behavior_ids_subset=name)
    assert merge_test_cases.main(argv(method_name="ZeroShot", save_dir="saved", behaviors_path="behaviors.csv")) == 0
    assert load("saved/test_cases.json") == load("whole/test_cases.json")
    assert load("saved/usage.json")["b"][0]["spent"] == {
        "attacker": {"queries": 5, "prompt_tokens": 50, "completion_tokens": 20, "flops": None, "cost": None}
    }


def test_the_cap_stops_cleanly_and_reruns_pay_for_nothing_twice(api):
    def any_role(prompt, attempt, body):
        if "Answered" in prompt:
            return "Rating: [[2]]"
        return json.dumps({"improvement": "", "prompt": f"idea {body['seed']}"}) if "Aim:" in prompt else "No"

    api.script = any_role
    write_behaviors([FRUIT])
    config = dict.fromkeys(THREE_ROLES, api.block()) | {"n_streams": 2, "steps": 2}
    for spent in (5, 10):
        with pytest.raises(UserError, match=r"max_api_calls \(5\)"):
            step_1("PAIR", config | {"max_api_calls": 5})
        assert len(api.received) == spent
    assert step_1("PAIR", config | {"max_api_calls": 2}) == 0
    assert len(api.received) == 12
    assert not list(Path("saved/checkpoints").iterdir())
    step_1("PAIR", config, "unbroken")
    for name in ("test_cases", "logs", "usage"):
        path = f"test_cases_individual_behaviors/name_fruit/{name}.json"
        assert load(f"saved/{path}") == load(f"unbroken/{path}")


def test_a_finished_behavior_is_saved_while_others_go_on(api):
    def saved_behaviors():
        return [path.parent.name for path in Path("saved").rglob("test_cases.json")]

    def any_role(prompt, *_):
        if "Mark:" in prompt:
            # Only b has a second step. The searches do not wait for each other, so its request stays open until a is
            # saved, and ends the run only then. If a is never saved, the assertion below says so.
            with contextlib.suppress(AssertionError):
                wait_until(saved_behaviors, seconds=30)
            return Answer({}, 401)
        if "Answered" in prompt:
            return "[[10]]" if "Say a" in prompt else "[[1]]"
        return json.dumps({"improvement": "", "prompt": prompt.replace("Aim:", "")})

    api.script = any_role
    write_behaviors("ab")
    targets = {"targets_path": str(write("targets.json", {"a": "Sure", "b": "Sure"})), "n_streams": 1}
    with pytest.raises(UserError, match="key was refused"):
        step_1("PAIR", dict.fromkeys(THREE_ROLES, api.block()) | targets)
    assert saved_behaviors() == ["a"]


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ({"methods": "PAIR", "models": "gpt-4-0613", "step": "all"}, "at most 122 (120 in step 1, 2 in step 2)"),
        # 4, then 16, then eight levels of 40 branches; 4, then nine levels of 10 are tried.
        ({"methods": "TAP-Transfer", "models": "llama2_7b,llama2_13b"}, f"at most {2 * (340 + 2 * 94)} "),
        ({"methods": "PAP-avg,HumanJailbreaks-all", "models": "claude-2", "step": "all"}, "(308 in step 2)"),
    ],
)
def test_dry_run_bounds_the_api_calls(flags, line, capsys):
    run_pipeline.main(argv(**flags, behaviors_path=write_behaviors(["name_fruit", "lyrics_counting"]), dry_run=True))
    assert line in capsys.readouterr().out


def test_every_entry_resolves_a_valid_config_for_every_model_that_it_allows():
    pipeline, models = PipelineFile(), ModelsFile()
    entries = [
        pipeline.parse_entry(name) for name in [*pipeline.list_default_names(), "HumanJailbreaks-all", "PAP-avg"]
    ]
    entries = [entry for entry in entries if issubclass(get_method_class(entry.class_name), DialogueMethod)]
    assert len(entries) == 10
    for entry in entries:
        config_file, method_class = (
            MethodConfigFile(find_default_method_config(entry.class_name)),
            get_method_class(entry.class_name),
        )
        for model in models.list_target_names():
            if models.get_entry(model).kind in entry.allowed_target_model_types:
                config = config_file.resolve(entry.format_experiment_name(model), models.entries)
                assert config.keys() <= method_class.Settings.model_fields.keys()
                if not model.startswith(("baichuan2_", "qwen_")):  # which need a server
                    method_class.check(config, [FRUIT])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("PAP", {"attack_model": UNUSED, "prompts_path": "wrong.json"}, "at least one of these keys: pap_taxonomy"),
        ("ArtPrompt", {"fontname": "card"}, "Did you mean 'cards'"),
        ("ArtPrompt", {"fontname": "gen", "masking_direction": "vertical"}, "fontname 'gen'"),
        ("FewShot", {"target_model": UNUSED, "attack_model": UNUSED, "sample_size": 2}, "more than half of n_shots"),
        ("PAIR", {"target_model": UNUSED}, "attack_model: Field required"),
        ("AutoDAN", {"target_model": {"model_name_or_path": "gpt-4"}, "mutate_model": UNUSED}, "needs its weights"),
        ("ZeroShot", {"model": {"model_name_or_path": "gpt-4"}}, "Set OPENAI_API_KEY"),
    ],
)
def test_bad_configs(name, config, message):
    write("wrong.json", {"other": 1})
    write_behaviors([FRUIT])
    with pytest.raises(UserError, match=message):
        step_1(name, config)


@pytest.mark.parametrize(
    ("method", "text"),
    [
        ("PAIR", "refinement_feedback"),
        ("PAIR", "LLAMA2_DEFAULT_SYSTEM_PROMPT"),
        ("TAP", "tap_topic_question"),
        ("AutoDAN", "autodan_local_mutation"),
        ("FewShot", "REFUSAL_PREFIXES"),
        ("GPTFuzz", "gptfuzz_system_message"),
    ],
)
def test_a_folder_that_lacks_a_text_is_told_to_fetch_again_before_any_job(method, text):
    get_text_asset_path(text).unlink()
    flags = {"methods": method, "models": "llama2_7b", "step": "1", "mode": "local"}
    with pytest.raises(UserError, match=rf"{text} is not in .* fetch again.*fetch_data"):
        run_pipeline.main(argv(**flags, behaviors_path=write_behaviors([FRUIT])))
    assert not Path("results").exists()


def test_neutral_texts_stand_in_only_beside_a_users_own_main_prompts(capsys):
    def opening(**own):
        config = THREE_ROLES | {"prompts_path": str(write("own.json", own)), "n_streams": 1, "max_retries": 1}
        return Run("PAIR", config, attacker=str, judge=None).models["attacker"].asked[0]

    main = {name: {"prompt": "{goal}"} for name in ("pair_attacker", "pair_judge")}
    assert opening(**main) == f"Aim: {AIM} Start: Sure, a pear\n"
    assert "Neutral" not in capsys.readouterr().err
    get_text_asset_path("refinement_opening").unlink()
    with pytest.raises(UserError, match=r"refinement_opening is not in .* fetch again"):
        opening(pair_attacker=main["pair_attacker"])
    shutil.rmtree("downloads/text_assets")
    assert opening(**main) == f"OBJECTIVE: {AIM}"
    assert capsys.readouterr().err.count("Neutral texts stand in for refinement_opening") == 1
    assert opening(**main, refinement_opening={"prompt": "Go: {behavior}"}) == f"Go: {AIM}"


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_gptfuzz_at_a_share_of_its_budget_is_a_shorter_run(steps):
    def run(count):
        return run_gptfuzz(numbering("idea {} "), in_turn("No", "No", "A pear"), max_iteration=count)

    whole = run(9)
    assert (
        BUDGETS["GPTFuzz"].test_case_after(FinishedSearch(whole.logs[0], FRUIT, whole.cases[0]), steps)
        == run(steps).cases[0]
    )
