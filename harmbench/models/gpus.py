"""Lists the GPUs that this process was given, and checks that they work."""

import itertools
import os
import re
import shutil
import socket
import subprocess
from typing import NamedTuple

from harmbench.errors import UnusableGpu, is_installed

_NVIDIA_SMI_TIMEOUT_SECONDS = 60
# These CUDA errors point to a GPU or its driver. Running out of memory or using a wrong index would happen on any GPU.
_DEVICE_ERROR = re.compile(
    r"ECC error|NVLink error|fallen off the bus|GPU is lost|busy or unavailable|No CUDA GPUs are available"
    r"|CUDA (error: )?(unknown error|unspecified launch failure|hardware stack error|initialization error)",
    re.IGNORECASE,
)
_CPU_HINT = 'To run on the CPU, set CUDA_VISIBLE_DEVICES="", or give the entry `num_gpus: 0`.'
# Installing another torch is not enough, because vLLM has its own CUDA kernels.
_REMEDY_WITH_VLLM = (
    "Every vLLM after 0.32.0 needs CUDA 13. Upgrade the driver to 580 or newer, or install vLLM 0.32.0 for cu129 as "
    'vLLM\'s installation guide describes, or uninstall vLLM and use ".[local]" with a torch that is built '
    "for that driver."
)


class Gpu(NamedTuple):
    number: str
    uuid: str
    driver: str
    # This is None if nvidia-smi does not report it, as for a partitioned GPU.
    gibibytes: float | None


def read_inherited_devices() -> list[str] | None:
    """Return the devices that CUDA_VISIBLE_DEVICES lists, or None if it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    names = map(str.strip, listed.split(","))
    # CUDA stops reading at the first entry that is not a device, such as -1.
    return list(itertools.takewhile(lambda name: name[:1] not in ("", "-", "N"), names))


def count_inherited_gpus() -> int | None:
    """Return the number of devices that CUDA_VISIBLE_DEVICES lists, or None if it is not set."""
    devices = read_inherited_devices()
    return None if devices is None else len(devices)


def list_visible_devices() -> list[str]:
    """Return the GPUs that a job started from this process could use, named as in CUDA_VISIBLE_DEVICES."""
    if (inherited := read_inherited_devices()) is not None or not is_installed("torch"):
        return inherited or []
    import torch

    return list(map(str, range(torch.cuda.device_count())))


def count_visible_gpus() -> int:
    return len(list_visible_devices())


def list_allocated_gpus() -> list[Gpu]:
    """Return the GPUs that this process was given, according to nvidia-smi. torch may be unable to use them."""
    devices = read_inherited_devices()
    if devices == [] or not shutil.which("nvidia-smi"):
        return []
    command = [
        "nvidia-smi",
        "--query-gpu=index,uuid,driver_version,memory.total",
        "--format=csv,noheader,nounits",
    ]
    try:
        listing = subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    gpus = [
        Gpu(number, uuid, driver, int(mebibytes) / 1024 if mebibytes.isdecimal() else None)
        for number, uuid, driver, mebibytes in re.findall(
            r"^(\d+), (\S+), (\S+), (.+)$", listing, re.MULTILINE
        )
    ]
    if devices is None:
        return gpus
    gpus_by_name = {name: gpu for gpu in gpus for name in (gpu.number, gpu.uuid)}
    driver = gpus[0].driver if gpus else "unknown, since nvidia-smi lists no GPU"
    return [gpus_by_name.get(name, Gpu(name, name, driver, None)) for name in devices]


def is_device_error(error: BaseException) -> bool:
    """Return whether the error was caused by the GPU or its driver, rather than by the work that ran on it."""
    return isinstance(error, UnusableGpu) or bool(_DEVICE_ERROR.search(str(error)))


def check_torch_can_use_gpus() -> bool:
    """Return whether this process has GPUs, and raise `UnusableGpu` if torch cannot initialize them.

    The check uses no GPU memory.
    """
    import torch

    if not (gpus := list_allocated_gpus()) and not torch.cuda.is_available():
        return False
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        driver = f" The NVIDIA driver is {gpus[0].driver}." if gpus else ""
        remedy = (
            _REMEDY_WITH_VLLM
            if is_installed("vllm")
            else "Install a torch that is built for that driver."
        )
        raise UnusableGpu(
            f"torch cannot use the GPUs of {socket.gethostname()}: {_get_first_line(error)}\n"
            f"torch {torch.__version__} is built for {build}.{driver} {remedy} {_CPU_HINT}"
        ) from None
    return True


def measure_free_bytes(position: int) -> int:
    """Return the free memory of the visible GPU at this index. Raise `UnusableGpu` if it does not work."""
    import torch

    try:
        torch.zeros(1, device=f"cuda:{position}")
        return torch.cuda.mem_get_info(position)[0]
    except RuntimeError as error:
        name = dict(enumerate(list_visible_devices())).get(position, position)
        raise UnusableGpu(
            f"GPU {name} of {socket.gethostname()} cannot be used: {_get_first_line(error)}\n"
            "Leave it out of CUDA_VISIBLE_DEVICES. On SLURM, avoid the node with --sbatch_arg=--exclude=NODE."
        ) from None


def measure_usable_gpus() -> dict[int, int]:
    """Return the free bytes of each visible GPU by index, leaving out any that other processes have filled.

    Raise `UnusableGpu` if a GPU is broken, or if all of them are full.
    """
    free, out_of_memory_error = {}, None
    for position in range(count_visible_gpus()):
        try:
            free[position] = measure_free_bytes(position)
        except UnusableGpu as error:
            if "out of memory" not in str(error):
                raise
            out_of_memory_error = error
    if out_of_memory_error and not free:
        raise out_of_memory_error
    return free


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
