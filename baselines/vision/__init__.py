"""What the image methods share."""
