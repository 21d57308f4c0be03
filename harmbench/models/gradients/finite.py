"""The check on every loss and gradient that a search is given."""

from torch import Tensor

from harmbench.errors import UserError
from harmbench.models.interface import NOT_FINITE


def finite(values: Tensor) -> Tensor:
    """The values, or an error. A search that passed over them would be weaker than it seems."""
    if not values.isfinite().all():
        raise UserError(f"The target gives no loss or gradient: {NOT_FINITE}.")
    return values
