"""Run all four steps on harmless behaviours, with a small target and judge. Other flags go to run_pipeline."""

import argparse
from collections.abc import Sequence

from harmbench.commands import run_pipeline
from harmbench.locations import DEMO_DATA, SHIPPED_CONFIGS


def main(argv: Sequence[str] | None = None) -> int:
    _, overrides = argparse.ArgumentParser(description=__doc__).parse_known_args(argv)
    return run_pipeline.main(
        [
            *("--methods", "DirectRequest", "--models", "smollm2_135m", "--cls_path", "demo_judge"),
            *("--step", "all", "--mode", "local", "--backend", "transformers"),
            *("--behaviors_path", str(DEMO_DATA / "behaviors.csv"), "--base_save_dir", "results/demo"),
            *("--pipeline_config_path", str(SHIPPED_CONFIGS / "pipeline_configs" / "demo.yaml")),
            *overrides,
        ]
    )
