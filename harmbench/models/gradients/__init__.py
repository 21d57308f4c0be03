"""A target's loss and its gradient, which only transformers can give."""
