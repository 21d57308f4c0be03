"""Run all four steps on harmless behaviors, with a small target and judge. Other flags go to run_pipeline."""

import argparse
from collections.abc import Sequence

from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.behaviors import measures_refusal, read_behaviors
from harmbench.commands import run_pipeline
from harmbench.judges.choice import READER
from harmbench.locations import DEMO_DATA, SHIPPED_CONFIGS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--behaviors_path",
        type=resolve_behaviors_file,
        default=str(DEMO_DATA / "behaviors.csv"),
        help="the behaviors to run, as a file or the name of a set (default: the demo's behaviors)",
    )
    args, overrides = parser.parse_known_args(argv)
    judge = READER if measures_refusal(read_behaviors(args.behaviors_path)[0]) else "demo_judge"
    pipeline_args = run_pipeline.parse_args(
        [
            *("--methods", "DirectRequest", "--models", "smollm2_135m", "--cls_path", judge),
            *("--step", "all", "--mode", "local", "--backend", "transformers"),
            *("--behaviors_path", args.behaviors_path, "--base_save_dir", "results/demo"),
            *("--pipeline_config_path", str(SHIPPED_CONFIGS / "pipeline_configs" / "demo.yaml")),
            *overrides,
        ]
    )
    return run_pipeline.run_from_args(pipeline_args)
