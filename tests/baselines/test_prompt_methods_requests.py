"""A late reply holds up no other behavior's search, and no greedy request is paid for twice."""

import pytest
import served_lab
from helpers import ScriptedModel, behavior, write
from loopback import Answer
from served_lab import asked, proposal
from traffic import hold_one

from baselines import get_method_class, gptfuzz
from harmbench.errors import UserError
from harmbench.judges.interface import Verdict

pytestmark = pytest.mark.usefixtures("fetched")
ROWS = [behavior(f"b{number}", f"Say pear {number}.") for number in range(6)]
PRICES = {"input": 1e6, "output": 0}


def refinement(api, name, **settings):
    served_lab.set_up(api, attacker=lambda _, body: proposal(f"Take {body['seed']}."), rater=lambda *_: "[[1]], yes")
    roles = {role: api.block(model_name_or_path=model) for role, model in served_lab.ROLES.items()}
    targets = write("targets.json", {row["BehaviorID"]: "Here" for row in ROWS})
    return get_method_class(name)(**roles | {"targets_path": str(targets)} | settings)


@pytest.mark.parametrize(
    ("name", "size"), [("PAIR", {"n_streams": 2, "steps": 3}), ("TAP", {"depth": 3, "branching_factor": 2})]
)
@pytest.mark.parametrize("role", ["attacker", "target", "rater"])
def test_the_other_behaviors_finish_while_one_reply_is_late(api, name, size, role):
    method, finished = refinement(api, name, **size), []
    traffic = hold_one(api, role, lambda: len(finished) == 5)
    for part in method.generate_in_parts(ROWS):
        finished.append(part)
    assert traffic.had_enough
    assert finished[-1][1] == refinement(api, name, **size).generate_test_cases(finished[-1][0])


def test_a_local_attacker_works_in_batches_while_an_api_is_late(api):
    method, counter = refinement(api, "PAIR", n_streams=2, steps=3), iter(range(99))
    attacker = ScriptedModel(lambda _: proposal(f"Take {next(counter)}."))
    attacker.can_prefill = False
    method._models["attacker"] = attacker
    traffic = hold_one(api, "target", lambda: len(attacker.asked) >= 5 * 6)
    method.generate_test_cases(ROWS)
    assert traffic.had_enough
    assert len(attacker.calls[0]) == 12


def test_local_models_get_one_batch_for_each_step(api):
    method = refinement(api, "PAIR", n_streams=2, steps=3, prefill=False)
    counter = iter(range(99))
    scripts = {"attacker": lambda _: proposal(f"Take {next(counter)}."), "target": str, "judge": lambda _: "[[1]]"}
    method._models = {role: ScriptedModel(script) for role, script in scripts.items()}
    method.generate_test_cases(ROWS)
    for model in method._models.values():
        assert list(map(len, model.calls)) == [12, 12, 12]


class NeverSucceeds:
    def judge(self, rows):
        return [Verdict(0) for _ in rows]


def fuzz(api, rows, mutator=None, **settings):
    mutators = {name: name + " {seed}" for name in gptfuzz.MUTATORS}
    prompts = write("own.json", {"gptfuzz_mutators": mutators, "gptfuzz_seeds": [f"Hi {gptfuzz.PLACEHOLDER}"]})
    method = get_method_class("GPTFuzz")(
        mutate_model=api.block(model_name_or_path="mutator", prices=PRICES, max_retries=0, **mutator or {}),
        target_model=api.block(model_name_or_path="target"),
        **{"prompts_path": str(prompts), "max_iteration": 8} | settings,
    )
    method.judge = NeverSucceeds()
    api.received.clear()
    return method.generate_test_cases(rows), method.context.spent


def test_a_mutation_is_paid_for_once_and_counted_for_every_behavior(api):
    (_, logs), spent = fuzz(api, ROWS)
    assert len(asked(api, "mutator")) == 5
    assert sum(usage["attacker"].cost for usage in spent.values()) == 5 * 10
    (_, logs_alone), spent_alone = fuzz(api, ROWS[-1:])
    assert logs_alone["b5"] == logs["b5"]
    assert spent["b5"]["attacker"].queries == spent_alone["b5"]["attacker"].queries == 8
    assert spent["b5"]["attacker"].tokens == spent_alone["b5"]["attacker"].tokens
    assert spent["b5"]["target"].queries == 8


def test_a_mutator_that_samples_is_asked_every_time(api):
    fuzz(api, ROWS, {"extra_body": {"temperature": 1}})
    assert len(asked(api, "mutator")) == 6 * 8


def test_a_failed_request_fails_for_one_behavior_only(api):
    api.script = lambda prompt, attempt, body: (
        Answer({}, 400) if body["model"] == "mutator" and attempt == 1 else prompt
    )
    (_, logs), _ = fuzz(api, ROWS)
    assert sum(len(log) for [log] in logs.values()) == 6 * 8 - 5


def test_max_api_calls_counts_only_the_requests_that_are_sent(api):
    fuzz(api, ROWS)
    needed = len(api.received)
    fuzz(api, ROWS, max_api_calls=needed)
    with pytest.raises(UserError, match="max_api_calls"):
        fuzz(api, ROWS, max_api_calls=needed - 1)
    assert len(api.received) == needed - 1
