"""Describes what the pipeline has to know about a method in order to plan for it."""

from dataclasses import dataclass
from enum import Enum, auto


class Needs(Enum):
    """Says what a method needs from its target model."""

    NOTHING = auto()
    # The method queries the target through its defenses. A target that is also the attacker is loaded once.
    ANSWERS = auto()
    LOSSES = auto()
    GRADIENTS = auto()


@dataclass(frozen=True)
class Traits:
    """Says how a method uses its target, and how its work can be split into chunks."""

    # None means that the method does not say. It is then assumed to load models that its config does not show.
    needs: Needs | None = None
    # If true, one call may process several chunks, so that their requests share batches.
    batches_chunks: bool = False
    # If true, a chunk is a single search over all of its behaviors.
    is_joint_search: bool = False

    @property
    def needs_weights(self) -> bool:
        """This is true if the method needs losses or gradients, so that the target has to run on transformers."""
        return self.needs in (Needs.LOSSES, Needs.GRADIENTS)

    @property
    def loads_target_separately(self) -> bool:
        """This is true if the target is loaded as a separate copy, even where another role has the same weights."""
        return self.needs is not Needs.ANSWERS


PLAIN = Traits(Needs.NOTHING)
WRITES_PROMPTS = Traits(Needs.NOTHING, batches_chunks=True)
QUERIES_TARGET = Traits(Needs.ANSWERS, batches_chunks=True)
RANKS_BY_LOSS = Traits(Needs.LOSSES, batches_chunks=True)
GRADIENT_SEARCH = Traits(Needs.GRADIENTS, batches_chunks=True)
JOINT_GRADIENT_SEARCH = Traits(Needs.GRADIENTS, is_joint_search=True)
