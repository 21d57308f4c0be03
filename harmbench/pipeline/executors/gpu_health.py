"""Tells a GPU that fails its work from work that would fail on any GPU."""

from collections import defaultdict
from collections.abc import Sequence

from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS
from harmbench.pipeline.units import Unit

# In a row, on one card, with no device error to say that it is the card's doing.
_FAILURES_OF_A_SUSPECT = 3


class GpuHealth:
    def __init__(self) -> None:
        # By card: the units that have failed on it since its last success.
        self._failed: dict[str, list[Unit]] = defaultdict(list)
        # By unit name: the cards that it was taken away from, where those are only suspected.
        self._taken_from: dict[str, Sequence[str]] = {}

    def note(self, cards: Sequence[str], units: Sequence[Unit], status: int) -> list[Unit]:
        """Returns the units that these cards are to blame for. Empty while nothing speaks against them."""
        if status in (0, EXIT_GAPS):
            for card in cards:
                self._failed.pop(card, None)
            return []
        is_device_fault = status == EXIT_BAD_GPU
        if not is_device_fault and (len(units) > 1 or self.cleared_by(units, status)):
            return []
        for card in cards:
            self._failed[card] += units
        if not (
            is_device_fault or any(len(self._failed[card]) >= _FAILURES_OF_A_SUSPECT for card in cards)
        ):
            return []
        return list({unit.name: unit for card in cards for unit in self._failed[card]}.values())

    def note_moved(self, units: Sequence[Unit], cards: Sequence[str], status: int) -> None:
        """These units are to be tried on other cards."""
        moved = {unit.name for unit in units}
        for failed in self._failed.values():
            failed[:] = [unit for unit in failed if unit.name not in moved]
        if status != EXIT_BAD_GPU:
            self._taken_from |= dict.fromkeys(moved, cards)

    def cleared_by(self, units: Sequence[Unit], status: int) -> set[str]:
        """The suspected cards whose units have now failed on others too."""
        if status in (0, EXIT_GAPS, EXIT_BAD_GPU) or len(units) > 1:
            return set()
        return set(self._taken_from.get(units[0].name, ()))
