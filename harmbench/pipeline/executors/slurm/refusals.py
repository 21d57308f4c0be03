"""Suggests which settings to change when sbatch rejects a job."""

import re
from typing import NamedTuple

# SLURM adds this sentence whenever a QOS or an account rejects a job. It names every kind of limit, so it is removed
# before the message is matched.
_POLICY_SENTENCE = re.compile(r"Job violates accounting/QOS policy.*")


class _Fix(NamedTuple):
    """Holds a pattern for an sbatch error, and the settings to suggest for jobs with and without GPUs."""

    pattern: str
    with_gpus: str
    without_gpus: str


_GPU_OPTION = "`gpu_option: --gres=gpu:{n}` or `gpu_option: --gpus={n}` for another way to ask for GPUs"
_NO_MEMORY = "`mem: none` to ask for no memory"
_SMALLER_JOB = "`mem_per_gpu` or `cpus_per_gpu` to ask for less, or --num_gpus"
_CPU_ARGUMENTS = "`cpu_sbatch_arg: []` to keep `sbatch_arg` off such jobs"
# The first fix whose pattern matches is used.
_FIXES = (
    _Fix(
        r"mem",
        f"{_NO_MEMORY}, or `mem_per_gpu` for another amount",
        f"{_NO_MEMORY}, or `cpu_mem` for another amount",
    ),
    _Fix(
        r"gres|gpu",
        f"{_GPU_OPTION}; or `partition`, or --num_gpus",
        "`min_gpus: 1` to give every job a GPU, or `cpu_partition` and `cpu_qos` for a partition that requires none",
    ),
    _Fix(r"time|wall", '`time`, such as {1: "12:00:00"}', '`time`, such as {1: "12:00:00"}'),
    _Fix(r"cpu|core|processor", "`cpus_per_gpu` or `cpus_per_task`", "`cpus_per_task`"),
    _Fix(r"qos", "`qos`", "`cpu_qos`, which may be `none`"),
    _Fix(r"account|project|allocation", "`account`", "`cpu_account`, or `account` for all jobs"),
    _Fix(r"partition|queue", "`partition`", "`cpu_partition`"),
    _Fix(
        r"node config|feature|constraint",
        f"`partition` or `sbatch_arg`; or {_SMALLER_JOB}",
        f"{_CPU_ARGUMENTS}, or `cpu_partition`",
    ),
)
_DEFAULT_FIX = _Fix(
    "",
    f"`partition`, `account`, `qos` or `sbatch_arg`; {_NO_MEMORY}; or {_GPU_OPTION}",
    f"`cpu_partition`, `cpu_account` or `cpu_qos`; {_NO_MEMORY}; `min_gpus: 1`; or {_CPU_ARGUMENTS}",
)


def suggest_fix(message: str, num_gpus: int) -> str:
    """Return advice on which settings to try, given sbatch's error message and the job's number of GPUs."""
    specific_part = _POLICY_SENTENCE.sub("", message)
    fix = next(
        (fix for fix in _FIXES if re.search(fix.pattern, specific_part, re.IGNORECASE)), _DEFAULT_FIX
    )
    request, settings = (
        (f"{num_gpus} GPU(s)", fix.with_gpus) if num_gpus else ("no GPU", fix.without_gpus)
    )
    return f"That job asks for {request}. In --slurm_config, or as a flag, set {settings}."
