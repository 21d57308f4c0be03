"""Try what this machine has, with tiny models. The output can be pasted into a bug report."""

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
from harmbench.doctor.subprocesses import run_apart
from harmbench.doctor.tiny_model import save_tiny_model
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.lineage.entries import versions
from harmbench.locations import fetch_advice
from harmbench.models.config import ModelsFile
from harmbench.models.gpus import visible_gpu_count
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.steps.options import ModelsFileOption
from harmbench.support.console import say


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="On a cluster, also run it on a GPU node, with srun."
    )
    parser.add_argument(
        "--base_save_dir", type=Path, default="./results", help="where to try locks (default: results)"
    )
    parser.add_argument(
        "--cls_path", default=PAPER_CLASSIFIER, help="the judge to look for (default: the paper's)"
    )
    flags.add_options(parser, ModelsFileOption)
    parser.add_argument("--slurm_config", help="as for run_pipeline")
    parser.add_argument("--partition", help="default: the cluster's own")
    return parser.parse_args(argv)


class _Examination:
    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()
        self.folder = Path(tempfile.mkdtemp(prefix="harmbench-doctor-"))
        self.has_logs_to_keep = False
        self.has_broken_gpu = False
        self._model = str(self.folder / "model")

    def check(self, title: str, check: Callable[[], str], remedy: str) -> bool:
        try:
            verdict, text = "pass", check()
        except Skipped as reason:
            verdict, text = "skip", str(reason)
        except (UserError, OSError) as error:
            verdict, text = "FAIL", f"{' '.join(str(error).split())}\n      Remedy: {remedy}"
        self.verdicts[verdict] += 1
        # A bug report should not give away the user's name.
        say(f"{verdict}  {title}: {text}".replace(f"{Path.home()}/", "~/"))
        return verdict != "FAIL"

    def check_with_model(self, title: str, check: ModelCheck, *arguments: str) -> None:
        def run() -> str:
            check.raise_if_not_possible()
            if check.gpus > 1 and self.has_broken_gpu:
                raise Skipped("a GPU has failed on its own")
            if not Path(self._model, "model.safetensors").exists():
                run_apart(save_tiny_model, self._model, log_path=self.folder / "model.log")
            log_path = self.folder / f"{'_'.join([check.function.__name__, *arguments])}.log"
            return run_apart(check.function, self._model, *arguments, log_path=log_path)

        self.has_logs_to_keep |= not self.check(title, run, check.remedy)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    models = ModelsFile(args.models_config_file)
    slurm_config = SlurmConfig.load(args.slurm_config, vars(args))
    installed = versions(("torch", "transformers", "vllm", "peft", "ray"))
    say(f"Python {platform.python_version()} on {platform.platform()}")
    say(", ".join(f"{name} {version or 'absent'}" for name, version in installed.items()))

    examination = _Examination()
    for index in range(max(1, visible_gpu_count())):
        examination.check_with_model(f"GPU {index}", model_checks.GPU, str(index))
    examination.has_broken_gpu = bool(examination.verdicts["FAIL"])
    for title, check in model_checks.CHECKS.items():
        examination.check_with_model(title, check)
    remedy = "Choose a --base_save_dir that you can write, on a file system with flock. Lustre needs `-o flock`."
    examination.check("Locks", partial(machine_checks.locks, args.base_save_dir), remedy)
    examination.check("The published data", machine_checks.fetched_data, fetch_advice())
    remedy = "Mend that, or name a copy in a folder with --cls_path."
    examination.check(
        "The classifier", partial(machine_checks.classifier, args.cls_path, models), remedy
    )
    remedy = (
        "See what `sinfo` says, and give --partition. Without SLURM, use --mode local or local_parallel."
    )
    examination.check("SLURM", partial(machine_checks.slurm, slurm_config), remedy)

    verdicts = examination.verdicts
    say(f"{verdicts['pass']} passed, {verdicts['FAIL']} failed, {verdicts['skip']} skipped.")
    if examination.has_logs_to_keep:
        say(f"The logs are in {examination.folder}")
    else:
        shutil.rmtree(examination.folder)
    return 1 if verdicts["FAIL"] else 0
