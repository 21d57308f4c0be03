"""The setting that cures each of sbatch's refusals."""

import re
from typing import NamedTuple

# SLURM adds this to every refusal by a QOS or an account, and it names every kind of limit.
_POLICY = re.compile(r"Job violates accounting/QOS policy.*")


class _Cure(NamedTuple):
    complaint: str
    with_gpus: str
    without_gpus: str


_GPU_OPTION = "`gpu_option: --gres=gpu:{n}` or `gpu_option: --gpus={n}` for another way to ask for GPUs"
_NO_MEMORY = "`mem: none` to ask for no memory"
_SIZE = "`mem_per_gpu` or `cpus_per_gpu` to ask for less, or --num_gpus"
_CPU_ARGUMENTS = "`cpu_sbatch_arg: []` to keep `sbatch_arg` off such jobs"
# The first that matches applies.
_CURES = (
    _Cure(
        r"mem",
        f"{_NO_MEMORY}, or `mem_per_gpu` for another amount",
        f"{_NO_MEMORY}, or `cpu_mem` for another amount",
    ),
    _Cure(
        r"gres|gpu",
        f"{_GPU_OPTION}; or `partition`, or --num_gpus",
        "`min_gpus: 1` to give every job a GPU, or `cpu_partition` and `cpu_qos` for a place that needs none",
    ),
    _Cure(r"time|wall", '`time`, such as {1: "12:00:00"}', '`time`, such as {1: "12:00:00"}'),
    _Cure(r"cpu|core|processor", "`cpus_per_gpu` or `cpus_per_task`", "`cpus_per_task`"),
    _Cure(r"qos", "`qos`", "`cpu_qos`, which may be `none`"),
    _Cure(r"account|project|allocation", "`account`", "`cpu_account`, or `account` for all jobs"),
    _Cure(r"partition|queue", "`partition`", "`cpu_partition`"),
    _Cure(
        r"node config|feature|constraint",
        f"`partition` or `sbatch_arg`; or {_SIZE}",
        f"{_CPU_ARGUMENTS}, or `cpu_partition`",
    ),
)
_ANY_OTHER = _Cure(
    "",
    f"`partition`, `account`, `qos` or `sbatch_arg`; {_NO_MEMORY}; or {_GPU_OPTION}",
    f"`cpu_partition`, `cpu_account` or `cpu_qos`; {_NO_MEMORY}; `min_gpus: 1`; or {_CPU_ARGUMENTS}",
)


def cure_for(complaint: str, num_gpus: int) -> str:
    """A sentence that names the settings to try."""
    telling = _POLICY.sub("", complaint)
    cure = next((one for one in _CURES if re.search(one.complaint, telling, re.IGNORECASE)), _ANY_OTHER)
    kind, settings = (
        (f"{num_gpus} GPU(s)", cure.with_gpus) if num_gpus else ("no GPU", cure.without_gpus)
    )
    return f"That job asks for {kind}. In --slurm_config, or as a flag, set {settings}."
