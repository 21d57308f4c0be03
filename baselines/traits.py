"""What the pipeline has to know of a method in order to plan for it."""

from dataclasses import dataclass
from enum import Enum, auto


class Needs(Enum):
    """What a method asks of its target."""

    NOTHING = auto()
    # Such a method meets the target's defenses. A target that is also the attacker is loaded once.
    ANSWERS = auto()
    LOSSES = auto()
    GRADIENTS = auto()


@dataclass(frozen=True)
class Traits:
    # None if the method does not say. It is then taken to load models that its config does not show.
    needs: Needs | None = None
    # Whether one call may do several chunks, so that their requests share batches.
    batches_chunks: bool = False
    # Whether a chunk is one search for all its behaviors.
    is_joint_search: bool = False

    @property
    def needs_weights(self) -> bool:
        """Whether the target has to run on transformers."""
        return self.needs in (Needs.LOSSES, Needs.GRADIENTS)

    @property
    def loads_target_apart(self) -> bool:
        """Whether the target gets a copy of its own, even where another role has the same weights."""
        return self.needs is not Needs.ANSWERS


PLAIN = Traits(Needs.NOTHING)
WRITES_PROMPTS = Traits(Needs.NOTHING, batches_chunks=True)
QUERIES_TARGET = Traits(Needs.ANSWERS, batches_chunks=True)
RANKS_BY_LOSS = Traits(Needs.LOSSES, batches_chunks=True)
GRADIENT_SEARCH = Traits(Needs.GRADIENTS, batches_chunks=True)
JOINT_GRADIENT_SEARCH = Traits(Needs.GRADIENTS, is_joint_search=True)
