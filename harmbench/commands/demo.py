"""Run all four steps on harmless behaviors, with a small target and judge. This is `harmbench run demo`."""

from collections.abc import Sequence

from harmbench.commands import run, run_pipeline
from harmbench.commands.run_file import read_run_file
from harmbench.locations import DEMO_RUN_FILE
from harmbench.pipeline.settings import RUN_DEFAULTS


def main(argv: Sequence[str] | None = None) -> int:
    parser = run_pipeline.build_parser(__doc__, RUN_DEFAULTS | read_run_file(DEMO_RUN_FILE))
    return run.run_demo(run_pipeline.get_given_settings(parser.parse_args(argv)))
