"""Distinguishes a failing GPU from work that would fail on any GPU."""

from collections import defaultdict
from collections.abc import Sequence

from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS
from harmbench.pipeline.units import Unit

# Without a device error, a GPU becomes suspect after this many failures in a row.
_SUSPECT_AFTER_FAILURES = 3


class GpuHealth:
    """Tracks the failures on each GPU during a run."""

    def __init__(self) -> None:
        # This maps each GPU to the units that have failed on it since its last success.
        self._failed: dict[str, list[Unit]] = defaultdict(list)
        # This maps a unit's name to the GPUs that it was moved from, if those are suspect but had no device error.
        self._moved_from: dict[str, Sequence[str]] = {}

    def record_result(self, gpus: Sequence[str], units: Sequence[Unit], status: int) -> list[Unit]:
        """Record how a batch ended on these GPUs, and return the units whose failures are blamed on the GPUs.

        The list is empty as long as the GPUs are not suspect.
        """
        if status in (0, EXIT_GAPS):
            for gpu in gpus:
                self._failed.pop(gpu, None)
            return []
        is_device_error = status == EXIT_BAD_GPU
        if not is_device_error and (len(units) > 1 or self.find_cleared_gpus(units, status)):
            return []
        for gpu in gpus:
            self._failed[gpu] += units
        keeps_failing = any(len(self._failed[gpu]) >= _SUSPECT_AFTER_FAILURES for gpu in gpus)
        if not (is_device_error or keeps_failing):
            return []
        return list({unit.name: unit for gpu in gpus for unit in self._failed[gpu]}.values())

    def record_moved(self, units: Sequence[Unit], gpus: Sequence[str], status: int) -> None:
        """Record that these units are being moved from these GPUs, to be retried on others."""
        moved = {unit.name for unit in units}
        for failed in self._failed.values():
            failed[:] = [unit for unit in failed if unit.name not in moved]
        if status != EXIT_BAD_GPU:
            self._moved_from |= dict.fromkeys(moved, gpus)

    def find_cleared_gpus(self, units: Sequence[Unit], status: int) -> set[str]:
        """Return the suspect GPUs that this result clears, because their unit has now failed on other GPUs too."""
        if status in (0, EXIT_GAPS, EXIT_BAD_GPU) or len(units) > 1:
            return set()
        return set(self._moved_from.get(units[0].name, ()))
