"""What the gradient methods share: where the suffix sits, the target that scores it, and checkpoints."""
