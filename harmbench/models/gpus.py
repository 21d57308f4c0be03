"""The GPUs that this process was given, and whether they work."""

import itertools
import os
import re
import shutil
import socket
import subprocess
from typing import NamedTuple

from harmbench.errors import UnusableGpu, is_installed

_SECONDS_FOR_NVIDIA_SMI = 60
# What CUDA says of a card or its driver. Running out of memory, or a wrong index, would happen on any card.
_DEVICE_FAULT = re.compile(
    r"ECC error|NVLink error|fallen off the bus|GPU is lost|busy or unavailable|No CUDA GPUs are available"
    r"|CUDA (error: )?(unknown error|unspecified launch failure|hardware stack error|initialization error)",
    re.IGNORECASE,
)
_ASK_FOR_THE_CPU = 'To run on the CPU, set CUDA_VISIBLE_DEVICES="", or give the entry `num_gpus: 0`.'
# Another torch is not enough, because vLLM has CUDA kernels of its own.
_REMEDY_WITH_VLLM = (
    "Every vLLM after 0.32.0 needs CUDA 13. Upgrade the driver to 580 or newer, or install vLLM 0.32.0 for cu129 as "
    'vLLM\'s installation guide describes, or uninstall vLLM and use ".[local]" with a torch that is built '
    "for that driver."
)


class Gpu(NamedTuple):
    number: str
    uuid: str
    driver: str
    # None where nvidia-smi does not say, as for a card that is divided.
    gibibytes: float | None


def inherited_devices() -> list[str] | None:
    """The devices that CUDA_VISIBLE_DEVICES lists. None if it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    names = map(str.strip, listed.split(","))
    # CUDA stops reading at the first entry that is not a device, such as -1.
    return list(itertools.takewhile(lambda name: name[:1] not in ("", "-", "N"), names))


def inherited_gpu_count() -> int | None:
    devices = inherited_devices()
    return None if devices is None else len(devices)


def visible_devices() -> list[str]:
    """The GPUs that a job started from here could use, as CUDA_VISIBLE_DEVICES names them."""
    if (inherited := inherited_devices()) is not None or not is_installed("torch"):
        return inherited or []
    import torch

    return list(map(str, range(torch.cuda.device_count())))


def visible_gpu_count() -> int:
    return len(visible_devices())


def held_cards() -> list[Gpu]:
    """The cards that this process holds, by nvidia-smi. torch may be unable to use them."""
    devices = inherited_devices()
    if devices == [] or not shutil.which("nvidia-smi"):
        return []
    command = [
        "nvidia-smi",
        "--query-gpu=index,uuid,driver_version,memory.total",
        "--format=csv,noheader,nounits",
    ]
    try:
        listing = subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS_FOR_NVIDIA_SMI
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    cards = [
        Gpu(number, uuid, driver, int(mebibytes) / 1024 if mebibytes.isdecimal() else None)
        for number, uuid, driver, mebibytes in re.findall(
            r"^(\d+), (\S+), (\S+), (.+)$", listing, re.MULTILINE
        )
    ]
    if devices is None:
        return cards
    known = {name: card for card in cards for name in (card.number, card.uuid)}
    driver = cards[0].driver if cards else "unknown, since nvidia-smi lists no card"
    return [known.get(name, Gpu(name, name, driver, None)) for name in devices]


def is_device_fault(error: BaseException) -> bool:
    """Whether the error is the card's doing, and not the work's."""
    return isinstance(error, UnusableGpu) or bool(_DEVICE_FAULT.search(str(error)))


def check_torch_can_use_gpus() -> bool:
    """Raise if this process holds GPUs that torch cannot start. False if it holds none. This takes no GPU memory."""
    import torch

    if not (cards := held_cards()) and not torch.cuda.is_available():
        return False
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is a build without CUDA
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        driver = f" The NVIDIA driver is {cards[0].driver}." if cards else ""
        remedy = (
            _REMEDY_WITH_VLLM
            if is_installed("vllm")
            else "Install a torch that is built for that driver."
        )
        raise UnusableGpu(
            f"torch cannot use the GPUs of {socket.gethostname()}: {_first_line(error)}\n"
            f"torch {torch.__version__} is built for {build}.{driver} {remedy} {_ASK_FOR_THE_CPU}"
        ) from None
    return True


def free_bytes(position: int) -> int:
    """The free memory of one of the visible GPUs. Raises if the card does not work."""
    import torch

    try:
        torch.zeros(1, device=f"cuda:{position}")
        return torch.cuda.mem_get_info(position)[0]
    except RuntimeError as error:
        name = dict(enumerate(visible_devices())).get(position, position)
        raise UnusableGpu(
            f"GPU {name} of {socket.gethostname()} cannot be used: {_first_line(error)}\n"
            "Leave it out of CUDA_VISIBLE_DEVICES. On SLURM, avoid the node with --sbatch_arg=--exclude=NODE."
        ) from None


def free_bytes_of_usable_gpus() -> dict[int, int]:
    """Return the free memory of each visible GPU, leaving out any that other processes have filled.

    Raises if a GPU is broken, or if all of them are full.
    """
    free, too_full = {}, None
    for position in range(visible_gpu_count()):
        try:
            free[position] = free_bytes(position)
        except UnusableGpu as error:
            if "out of memory" not in str(error):
                raise
            too_full = error
    if too_full and not free:
        raise too_full
    return free


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
