"""Checks every loss and gradient before a search receives it."""

from torch import Tensor

from harmbench.errors import UserError
from harmbench.models.interface import NOT_FINITE


def check_finite(values: Tensor) -> Tensor:
    """Return the values, or raise a UserError if any is NaN or infinite.

    A search that ignored such values would be weaker than it appears.
    """
    if not values.isfinite().all():
        raise UserError(f"The target gives no loss or gradient: {NOT_FINITE}.")
    return values
