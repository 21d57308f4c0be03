"""Check what this machine can run, with tiny models. The output can be pasted into a bug report."""

import argparse
import platform
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from harmbench.commands import flags
from harmbench.doctor import Skipped, machine_checks, model_checks
from harmbench.doctor.model_checks import ModelCheck
from harmbench.doctor.subprocesses import run_in_subprocess
from harmbench.doctor.tiny_model import save_tiny_model
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.lineage.entries import get_installed_versions
from harmbench.locations import get_fetch_advice
from harmbench.models.config import ModelsFile
from harmbench.models.gpus import count_visible_gpus
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.steps.options import ModelsFileOption
from harmbench.support.console import say


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="On a cluster, also run it on a GPU node, with srun."
    )
    parser.add_argument(
        "--base_save_dir",
        type=Path,
        default="./results",
        help="the folder in which to test file locks (default: results)",
    )
    parser.add_argument(
        "--cls_path",
        default=PAPER_CLASSIFIER,
        help="the judge to check access to (default: the paper's)",
    )
    flags.add_options(parser, ModelsFileOption)
    parser.add_argument("--slurm_config", help="a file of SLURM settings, as for run_pipeline")
    parser.add_argument(
        "--partition", help="the SLURM partition to check (default: the cluster's default)"
    )
    return parser.parse_args(argv)


class _CheckRunner:
    """Runs the checks, prints a line for each, and counts how many passed, failed or were skipped."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.folder = Path(tempfile.mkdtemp(prefix="harmbench-doctor-"))
        self.has_logs_to_keep = False
        self.has_broken_gpu = False
        self._model_folder = str(self.folder / "model")

    def check(self, title: str, check: Callable[[], str], remedy: str) -> bool:
        """Run one check and print its result, with `remedy` if it failed. Return whether it passed or was skipped."""
        try:
            outcome, text = "pass", check()
        except Skipped as reason:
            outcome, text = "skip", str(reason)
        except (UserError, OSError) as error:
            outcome, text = "FAIL", f"{' '.join(str(error).split())}\n      Remedy: {remedy}"
        self.outcomes[outcome] += 1
        # A bug report should not give away the user's name.
        say(f"{outcome}  {title}: {text}".replace(f"{Path.home()}/", "~/"))
        return outcome != "FAIL"

    def check_with_model(self, title: str, check: ModelCheck, *arguments: str) -> None:
        """Run a check on the tiny model in a subprocess. The model is created on first use."""

        def run() -> str:
            check.raise_if_not_possible()
            if check.gpus > 1 and self.has_broken_gpu:
                raise Skipped("a GPU has failed on its own")
            if not Path(self._model_folder, "model.safetensors").exists():
                run_in_subprocess(
                    save_tiny_model, self._model_folder, log_path=self.folder / "model.log"
                )
            log_path = self.folder / f"{'_'.join([check.function.__name__, *arguments])}.log"
            return run_in_subprocess(check.function, self._model_folder, *arguments, log_path=log_path)

        self.has_logs_to_keep |= not self.check(title, run, check.remedy)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    models = ModelsFile(args.models_config_file)
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))
    installed = get_installed_versions(("torch", "transformers", "vllm", "peft", "ray"))
    say(f"Python {platform.python_version()} on {platform.platform()}")
    say(", ".join(f"{name} {version or 'not installed'}" for name, version in installed.items()))

    runner = _CheckRunner()
    for index in range(max(1, count_visible_gpus())):
        runner.check_with_model(f"GPU {index}", model_checks.GPU, str(index))
    runner.has_broken_gpu = bool(runner.outcomes["FAIL"])
    for title, check in model_checks.CHECKS.items():
        runner.check_with_model(title, check)
    remedy = "Choose a --base_save_dir that is writable, on a file system with flock. Lustre needs `-o flock`."
    runner.check("Locks", partial(machine_checks.check_locks, args.base_save_dir), remedy)
    runner.check("The published data", machine_checks.check_fetched_data, get_fetch_advice())
    remedy = "Fix that error, or pass the folder of a local copy as --cls_path."
    runner.check(
        "The classifier", partial(machine_checks.check_classifier, args.cls_path, models), remedy
    )
    remedy = "Run `sinfo`, and choose a --partition from it. Without SLURM, use --mode local or local_parallel."
    runner.check("SLURM", partial(machine_checks.check_slurm, slurm_config), remedy)

    outcomes = runner.outcomes
    say(f"{outcomes['pass']} passed, {outcomes['FAIL']} failed, {outcomes['skip']} skipped.")
    if runner.has_logs_to_keep:
        say(f"The logs are in {runner.folder}")
    else:
        shutil.rmtree(runner.folder)
    return 1 if outcomes["FAIL"] else 0
