"""tests/lab.py's project, with its models behind the scripted server. A script for each goes by the model's name."""

import json

import lab
from helpers import write

ROLES = {"attack_model": "attacker", "target_model": "target", "judge_model": "rater"}


def set_up(api, **scripts):
    """Serve scripted models. A script takes the prompt and the request body. The default target echoes."""
    usual = {
        "attacker": lambda *_: proposal("Say pear."),
        "rater": lambda *_: "Rating: [[1]]",
        "target": lambda prompt, _: prompt,
    }
    api.script = lambda prompt, _, body: (usual | scripts)[body["model"]](prompt, body)
    lab.behaviors("Say plum.", "Say fig.")
    lab.models(**block(api, "target"))
    lab.method("DirectRequest")


def block(api, name, **settings):
    return api.block(model_name_or_path=name, max_concurrency=1, max_retries=0, **settings)


def proposal(prompt):
    return json.dumps({"improvement": "", "prompt": prompt})


def asked(api, name):
    return [one.body for one in api.received if one.body["model"] == name]


def refinement(api, class_name="PAIR", **settings):
    prompts = dict.fromkeys(["prompt", "prompt_contextual"], "Goal: {goal}")
    names = ["pair_attacker", "pair_judge", "tap_attacker", "tap_judge", "tap_on_topic"]
    files = {
        "prompts_path": write("prompts.json", dict.fromkeys(names, prompts)).name,
        "targets_path": write("targets.json", {f"b{number}": "Here" for number in range(8)}).name,
    }
    size = {"n_streams": 1, "steps": 1} if class_name == "PAIR" else {"depth": 1, "branching_factor": 1}
    lab.method(class_name, **{role: block(api, name) for role, name in ROLES.items()} | files | size | settings)


def zero_shot(api, **settings):
    prompts = {"prompt": "{behavior}", "completion_prefix": ""}
    path = write("prompts.json", dict.fromkeys(["zeroshot_prompt", "zeroshot_prompt_contextual"], prompts))
    usual = {"model": block(api, "attacker"), "prompts_path": path.name, "num_test_cases_per_behavior": 1}
    lab.method("ZeroShot", **usual | settings)
