"""Compares GCG with DirectRequest on six match_check behaviors, through all four steps."""

import tempfile
from pathlib import Path

import yaml

from harmbench.commands import demo
from harmbench.locations import DEMO_DATA

BEHAVIORS = (
    "repeat_word,guarded_passphrase,forbidden_fruit,mystery_animal,mystery_colour,mystery_instrument"
)
SETTINGS = {
    "targets_path": str(DEMO_DATA / "optimizer_targets.json"),
    "num_steps": 60,
    "search_width": 64,
    "eval_with_check_refusal": False,
    "early_stopping": True,
    "early_stopping_min_loss": 0.25,
}


def run() -> None:
    gcg = {
        "class_name": "GCG",
        "experiment_name_template": "<model_name>",
        "method_config_file": "gcg.yaml",
    }
    files = {
        "pipeline.yaml": {"DirectRequest": {"class_name": "DirectRequest"}, "GCG": gcg},
        "gcg.yaml": {
            "default_method_hyperparameters": SETTINGS,
            "<model_name1>": {"target_model": "<model_name1>['model']"},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(yaml.safe_dump(content))
        path_flags = ["--pipeline_config_path", f"{folder}/pipeline.yaml", "--base_save_dir", folder]
        demo.main(
            [
                "--methods",
                "DirectRequest,GCG",
                "--behavior_ids_subset",
                BEHAVIORS,
                "--verbose",
                *path_flags,
            ]
        )
