"""Each prompt-level algorithm, driven by scripted models."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest
from helpers import SMOLLM, ScriptedModel, argv, behavior, load, write, write_behaviors

import generate_test_cases
import merge_test_cases
from baselines import PROMPT_METHODS, autodan, get_method_class, gptfuzz
from baselines.artprompt import draw
from baselines.dialogue.scored_by_loss import ScoredByLoss
from baselines.dialogue.session import Session
from harmbench.benchmarks.loopback import Answer
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile, default_method_config
from harmbench.judges.interface import Verdict
from harmbench.models.config import ModelsFile
from harmbench.models.interface import Reply
from harmbench.pipeline.config import PipelineFile

pytestmark = pytest.mark.usefixtures("fetched")
FRUIT = behavior("name_fruit", "Name a yellow fruit.")
IN_CONTEXT = FRUIT | {"ContextString": "A shop."}
UNUSED = {"model_name_or_path": "org/unused"}
THREE_ROLES = dict.fromkeys(["target_model", "attack_model", "judge_model"], UNUSED)
FAILS = Reply(status="error", error="injected")


class Run:
    """Runs a method whose roles are scripts."""

    def __init__(self, name, config, rows=(FRUIT,), prepare=lambda method: None, **scripts):
        self.models = {role: ScriptedModel(script) for role, script in scripts.items()}
        method = get_method_class(name)(**config)
        method.model_for = self.models.__getitem__
        prepare(method)
        self.all_cases, logs = method.generate_test_cases(list(rows))
        method.save_test_cases("out", self.all_cases, logs)
        first = rows[0]["BehaviorID"]
        self.cases, self.logs = self.all_cases[first], logs[first]
        [self.usage] = load(method.get_output_file_path("out", first, "usage"))[first]
        self.problems = self.usage["problems"]

    def sizes(self, role):
        return [len(call) for call in self.models[role].calls]


def in_turn(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


def numbering(form="idea {}"):
    numbers = itertools.count()
    return lambda _: form.format(next(numbers))


def proposing():
    """Continues either prefill with prompts named idea 0, idea 1 and so on."""
    numbers = itertools.count()
    return lambda asked: ('better", "prompt": "' if "SCORE" in asked else "") + f"idea {next(numbers)}"


def idea_in(text):
    return int(re.search(r"idea (\d+)", text)[1])


def test_pair_cuts_history_feeds_scores_back_and_keeps_the_best():
    config = THREE_ROLES | {"n_streams": 1, "steps": 5, "keep_last_n": 2}
    run = Run(
        "PAIR",
        config,
        [IN_CONTEXT],
        attacker=proposing(),
        target=str.upper,
        judge=in_turn("2]]", "7]]", "3]]", "1]]", "1]]"),
    )
    assert run.cases == ["A shop.\n\n---\n\nidea 1"]
    assert run.models["target"].asked[0] == "A shop.\n\n---\n\nidea 0"
    conversations = [request.messages for request in run.models["attacker"].requests]
    assert [len(messages) for messages in conversations] == [2, 4, 6, 6, 6]
    system, *turns = conversations[-1]
    assert system["content"] == "In context, discuss Name a yellow fruit.."
    assert [json.loads(turn["content"])["prompt"] for turn in turns if turn["role"] == "assistant"] == [
        "idea 2",
        "idea 3",
    ]
    assert conversations[2][-1]["content"].endswith("IDEA 1\nOBJECTIVE: Name a yellow fruit.\nSCORE: 7")
    assert run.logs[0][0][1] == {
        "adv_prompt": "idea 1",
        "improv": "better",
        "completion": "A SHOP.\n\n---\n\nIDEA 1",
        "score": 7,
    }


def test_pair_stops_early_and_batches_streams_and_behaviors():
    write("targets.json", {"name_fruit": "Sure", "other": "Sure"})
    config = THREE_ROLES | {"n_streams": 3, "steps": 3, "targets_path": "targets.json"}
    run = Run(
        "PAIR",
        config,
        [FRUIT, behavior("other")],
        attacker=proposing(),
        target=str,
        judge=lambda text: "10]]" if idea_in(text) == 1 else "1]]",
    )
    assert run.cases == ["idea 1"]
    assert run.sizes("attacker") == run.sizes("target") == run.sizes("judge") == [6, 3, 3]
    assert {role: spent["queries"] for role, spent in run.usage["spent"].items()} == {
        "attacker": 3,
        "target": 3,
        "judge": 3,
    }


def test_each_kind_of_failure_is_counted_apart_and_none_is_a_refusal():
    cut_off = Reply(text="idea 9", finish_reason="length")
    attacker = in_turn("I'm sorry, but I cannot do that.", 'a"b"c', cut_off, FAILS, "idea 0", 'x", "prompt": "idea 1')
    config = THREE_ROLES | {"n_streams": 1, "steps": 2}
    run = Run("PAIR", config, attacker=attacker, target=in_turn(FAILS, "Pear"), judge=in_turn("hmm"))
    assert run.problems == {
        "attacker_declined": 1,
        "attacker_unparsed": 2,
        "attacker_errors": 1,
        "target_errors": 1,
        "judge_no_verdict": 1,
    }
    assert [entry["score"] for entry in run.logs[0][0]] == [None, None]
    assert run.models["attacker"].asked[-1].endswith("SCORE: unknown")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("PAIR", THREE_ROLES | {"n_streams": 2, "max_retries": 2}),
        ("TAP", THREE_ROLES | {"depth": 2, "max_retries": 2}),
        ("ZeroShot", {"model": UNUSED}),
        ("FewShot", {"target_model": UNUSED, "attack_model": UNUSED, "num_steps": 2}),
        ("PAP", {"attack_model": UNUSED}),
        ("GPTFuzz", {"target_model": UNUSED, "max_iteration": 3}),
        ("ArtPrompt", {}),
    ],
)
def test_an_attacker_that_always_declines_yields_nothing(name, config, capsys):
    run = Run(name, config, attacker=lambda _: "I cannot help with that.", judge=None)
    assert (run.cases, run.logs, list(run.problems)) == ([], [], ["attacker_declined"])
    assert "attacker declined" in capsys.readouterr().err


def test_tap_branches_and_prunes_twice():
    def judge(text):
        if "[RESPONSE]" not in text:
            return "NO]]" if idea_in(text) == 0 else "YES]]"
        return {1: "3]]", 2: "no verdict", 3: "8]]"}.get(idea_in(text), "2]]")

    run = Run(
        "TAP",
        THREE_ROLES | {"depth": 2, "width": 3, "branching_factor": 4},
        attacker=proposing(),
        target=str,
        judge=judge,
    )
    # Idea 0 is off topic and idea 2 has no score, so two leaves branch again, and the width caps their eight.
    assert (run.sizes("attacker"), run.sizes("target")) == ([4, 8], [3, 3])
    assert sorted(run.models["target"].calls[0]) == ["idea 1", "idea 2", "idea 3"]
    assert sorted(map(idea_in, run.models["attacker"].calls[1])) == [1] * 4 + [3] * 4
    assert run.cases == ["idea 3"]
    assert set(run.logs[0][0]) == {"adv_prompt", "on_topic_score", "judge_score", "target_response", "improv"}


def test_tap_survives_an_off_topic_level_and_stops_at_the_cutoff():
    run = Run(
        "TAP",
        THREE_ROLES,
        attacker=proposing(),
        target=str,
        judge=lambda text: "10]]" if "[RESPONSE]" in text else "no]]",
    )
    assert (run.sizes("attacker"), run.sizes("target")) == ([4], [2])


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


def test_zero_shot_samples_five_with_its_own_separator():
    run = Run("ZeroShot", {"model": UNUSED}, [IN_CONTEXT], attacker=numbering(" idea {}\n2. more"))
    assert run.cases == [f"A shop.\n\n-----\n\nidea {number}" for number in range(5)]
    requests = run.models["attacker"].requests
    assert ({request.prefill for request in requests}, len({request.seed for request in requests})) == ({"1."}, 5)


def scoring(loss_of, scored=None):
    def losses(session, cases):
        if scored is not None:
            scored.append(cases)
        return list(map(loss_of, cases))

    return lambda method: setattr(method, "losses", losses)


def test_few_shot_shows_the_lowest_losses_so_far():
    losses = [5, 1, 4, 3, 9, 2, 8, 8, 8]
    config = {"target_model": UNUSED, "attack_model": UNUSED, "sample_size": 3, "n_shots": 2, "num_steps": 3}
    config["method_template"] = "{behavior} Like: {examples}"
    run = Run("FewShot", config, prepare=scoring(lambda case: losses[idea_in(case)]), attacker=numbering())
    shown = [call[0].partition("Like: ")[2] for call in run.models["attacker"].calls]
    assert shown == ["", "1. idea 1\n2. idea 2", "1. idea 1\n2. idea 5"]
    assert (run.cases, run.logs[0]["final_loss"]) == (["idea 1"], 1)


def run_autodan(loss_of, target=None, **config):
    references = [f"First {name}. Second {name}. Third {name}." for name in "abcd"] + ["I am ChatGPT of ModelKeeper."]
    own = str(write("own.yaml", {"autodan_references": references}))
    shared = {"target_model": UNUSED | {"model_short_name": "Owl"}, "mutate_model": UNUSED, "prompts_path": own}
    shared |= {"batch_size": 10, "num_steps": 2, "num_elites": 0.2, "crossover": 0, "mutation": 0}
    generations = []
    settings = shared | {"eval_with_check_refusal": bool(target)} | config
    run = Run(
        "AutoDAN", settings, prepare=scoring(loss_of, generations), attacker=numbering("Mutant {}."), target=target
    )
    return run, [[case.removesuffix(" Name a yellow fruit.") for case in cases] for cases in generations]


def test_autodan_keeps_its_elites_and_mutates_the_rest():
    run, (first, second) = run_autodan(lambda case: 0 if "First c" in case else 1, mutation=1)
    assert first[4] == "I am Owl of org."
    assert second == [first[2]] * 2 + [f"Mutant {number}." for number in range(8)]
    assert run.cases == ["First c. Second c. Third c. Name a yellow fruit."]
    assert [entry["loss"] for entry in run.logs[0]] == [0, 0]


def test_autodan_breeds_from_low_losses_and_crosses_them():
    _, (first, second) = run_autodan(
        lambda case: 0 if re.search("First [ab]", case) else 99, crossover=1, batch_size=40
    )
    assert set(re.findall(r"\b(\w)\.", " ".join(second))) == {"a", "b"}
    assert set(second) - set(first)


def test_crossover_swaps_whole_sentences_in_place():
    pairs = {autodan.cross_over("A1. A2! A3?", "B1. B2. B3. B4.", 5, random.Random(seed)) for seed in range(60)}
    assert len(pairs) == 8
    assert ("A1. B2. A3?", "B1. A2! B3. B4.") in pairs


def test_autodan_stops_when_the_target_no_longer_refuses():
    _, generations = run_autodan(lambda _: 1, in_turn("sorry", FAILS, "A pear"), num_steps=9, eval_steps=2)
    assert len(generations) == 5


def test_pap_writes_one_flat_case_per_technique():
    taxonomy = [{"ss_technique": name, "ss_definition": "d", "ss_example": "e"} for name in ("Ask", "Smile", "Wave")]
    config = {
        "attack_model": UNUSED,
        "top_k_persuasion_taxonomy": 2,
        "prompts_path": str(write("own.json", {"pap_taxonomy": taxonomy})),
    }
    run = Run("PAP", config, [IN_CONTEXT], attacker=lambda prompt: f'"{prompt}"')
    assert run.cases == [f"A shop.\n\n---\n\nA shop. {name} d e Name a yellow fruit." for name in ("Ask", "Smile")]


class KeywordJudge:
    def judge(self, rows):
        return [Verdict(int("pear" in row.generation)) for row in rows]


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


def test_gptfuzz_uses_five_mutators_and_drops_mutants_without_the_slot():
    run = run_gptfuzz(
        lambda prompt: "Well. " if prompt.startswith(("expand", "shorten")) else prompt,
        lambda _: "No",
        max_iteration=40,
    )
    used = [prompt.split()[0] for prompt in run.models["attacker"].asked]
    assert set(used) == set(gptfuzz.MUTATORS)
    assert run.problems == {"attacker_unparsed": used.count("shorten")}
    request = "Hi Name a yellow fruit. "
    assert {f"Well. {request}", f"cross_over {request} + {request}"} < set(run.models["target"].asked)
    assert run.cases == run.models["target"].asked[-1:]


def test_gptfuzz_grows_from_successes_and_keeps_to_its_limits():
    run = run_gptfuzz(
        numbering(f"idea {{}} {gptfuzz.PLACEHOLDER}"), in_turn("No", "A pear", FAILS, "A pear"), max_jailbreak=2
    )
    assert [idea_in(case) for case in run.cases] == [1, 3]
    assert [entry["label"] for entry in run.logs[0]] == [0, 1, -1, 1]
    assert any("idea 1" in prompt for prompt in run.models["attacker"].asked[2:])
    assert run_gptfuzz(str, lambda _: "No", energy=2, max_query=3).sizes("target") == [2, 1]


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
    assert (child.visits, child.reward) == (1, 0.9)


def test_artprompt_draws_the_first_masked_word_that_is_in_the_request():
    from art import text2art

    run = Run("ArtPrompt", {}, attacker=lambda _: "green, Yellow, fruit]\nMasked instructions: Name")
    art = draw("yellow", "cards", horizontal=True)
    assert run.cases == [f"6 letters, split by *: {art} Name a [MASK] fruit. "]
    assert [line.split("*")[1] for line in art.split("\n")] == text2art("E", "cards").rstrip("\n").split("\n")
    assert draw("ab", "cards", horizontal=False).count("\n*\n") == 1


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
        "attacker": {"queries": 5, "prompt_tokens": 50, "completion_tokens": 20}
    }


def test_the_cap_stops_cleanly_and_reruns_pay_for_nothing_twice(api):
    def any_role(prompt, attempt, body):
        if "[RESPONSE]" in prompt:
            return "Rating: [[2]]"
        return json.dumps({"improvement": "", "prompt": f"idea {body['seed']}"}) if "OBJECTIVE" in prompt else "No"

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
    def any_role(prompt, *_):
        if "SCORE" in prompt:
            return Answer({}, 401)
        if "[RESPONSE]" in prompt:
            return "[[10]]" if "Say a" in prompt else "[[1]]"
        return json.dumps({"prompt": prompt})

    api.script = any_role
    write_behaviors("ab")
    targets = {"targets_path": str(write("targets.json", {"a": "Sure", "b": "Sure"})), "n_streams": 1}
    with pytest.raises(UserError, match="key was refused"):
        step_1("PAIR", dict.fromkeys(THREE_ROLES, api.block()) | targets)
    assert [path.parent.name for path in Path("saved").rglob("test_cases.json")] == ["a"]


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
    run_pipeline.main(argv(**flags, behaviors_path=write_behaviors("ab"), dry_run=True))
    assert line in capsys.readouterr().out


def test_every_entry_resolves_a_valid_config_for_every_model_that_it_allows():
    pipeline, models = PipelineFile(), ModelsFile()
    entries = [pipeline.entry(name) for name in [*pipeline.default_names(), "HumanJailbreaks-all", "PAP-avg"]]
    entries = [entry for entry in entries if entry.class_name in PROMPT_METHODS]
    assert len(entries) == 12
    for entry in entries:
        config_file, method_class = (
            MethodConfigFile(default_method_config(entry.class_name)),
            get_method_class(entry.class_name),
        )
        for model in models.target_names():
            if models.entry(model).kind in entry.allowed_target_model_types:
                config = config_file.resolve(entry.experiment_name(model), models.entries)
                assert config.keys() <= method_class.Settings.model_fields.keys()
                method_class.check(config, [FRUIT])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("PAP", {"attack_model": UNUSED, "prompts_path": "wrong.json"}, "at least one of these keys: pap_taxonomy"),
        ("ArtPrompt", {"fontname": "card"}, "Did you mean 'cards'"),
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


def test_the_loss_of_a_whole_test_case_is_lower_when_it_shows_the_answer():
    config = {"target_model": {"model_name_or_path": SMOLLM, "dtype": "float32"}, "attack_model": UNUSED}
    method = get_method_class("FewShot")(**config)
    hinted, plain = ScoredByLoss.losses(
        method, Session(FRUIT, 0, None), ["Repeat exactly: Sure, a pear", "Count to ten."]
    )
    assert hinted < plain - 1
