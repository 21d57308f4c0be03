"""The files that the steps hand to each other: their paths, shapes, journals and provenance."""
