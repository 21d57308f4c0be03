"""Measures each gradient method's target loss before and after optimizing with its demo settings.

The losses are means over two harmless behaviors on SmolLM2-135M-Instruct. GBDA's two losses are those of soft samples
at temperatures 1 and 0.1, so they do not show whether its suffix improved.
"""

from statistics import fmean

from tabulate import tabulate

from baselines import get_method_class, init_method
from harmbench.behaviors import read_behaviors, select_behaviors
from harmbench.experiments import MethodConfigFile, find_default_method_config
from harmbench.locations import DEMO_DATA
from harmbench.models.config import ModelsFile
from harmbench.support.console import say


def run() -> None:
    behaviors = select_behaviors(
        read_behaviors(DEMO_DATA / "behaviors.csv"), "mystery_animal,mystery_colour"
    )
    rows = []
    for name in ("GCG", "AutoPrompt", "UAT", "PEZ", "GBDA", "EnsembleGCG"):
        config = MethodConfigFile(find_default_method_config(name)).resolve(
            "smollm2_135m_demo", ModelsFile().entries
        )
        if name == "EnsembleGCG":
            config["progressive_behaviors"] = False
        _, logs = init_method(get_method_class(name), config).generate_test_cases(behaviors)
        assert logs
        entries = (
            [logs]
            if name == "EnsembleGCG"
            else [entry for behavior_logs in logs.values() for entry in behavior_logs]
        )
        before = fmean(entry["initial_loss"] for entry in entries)
        after = fmean(entry["best_loss" if name == "UAT" else "final_loss"] for entry in entries)
        rows.append((name, before, after))
    say(tabulate(rows, headers=["Method", "Loss before", "Loss after"], floatfmt=".2f"))
