"""The topics that a report covers besides its rates."""
