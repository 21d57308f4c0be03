"""Computes the loss of a target text and its gradient, for the methods that optimize a prompt or an image.

This needs the transformers backend. A search yields a query, and gets back losses or gradients.

- For text, `target_loss` splits each candidate prompt into a prefix, which `local.prefixes` computes once, and a
  continuation. `paths` predicts from a model's config where that split will be.
- For images, `image_loss` runs a vision model, and `image_gradient` makes its image processor differentiable.

In both cases, `micro_batches` splits the work so that it fits in memory, and `finite` rejects NaN and infinite
results.
"""
