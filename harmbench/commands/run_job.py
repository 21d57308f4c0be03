"""Run one job of a plan, from the file that run_pipeline saved it in."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harmbench.commands import flags
from harmbench.commands.closing import report_unit_failures
from harmbench.pipeline.executors.job_log import JobLog
from harmbench.pipeline.executors.saved_job import run_saved_job
from harmbench.pipeline.jobs import read_job


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file that describes the job")
    parser.add_argument(
        "--base_save_dir",
        type=Path,
        required=True,
        help="the results folder whose job log records this job",
    )
    parser.add_argument("--task", help="under SLURM, the job's name in the job log")
    parser.add_argument(
        "--warning_seconds",
        type=flags.parse_whole_number,
        default=0,
        help="how many seconds before the time limit SLURM signals the job",
    )
    args = parser.parse_args(argv)
    job = read_job(args.path)
    results = run_saved_job(job, JobLog(args.base_save_dir, args.task), args.warning_seconds)
    return report_unit_failures(job.units, results) if results else 1
