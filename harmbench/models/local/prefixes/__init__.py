"""Computes the tokens that prompts share only once, for generation, judges and losses alike.

`tree.PrefixTree` remembers the prefixes that a model has read. A caller asks it for the KV cache of a batch of prompts,
or for the logits of continuations, and the tree computes only what it does not hold yet. It has two implementations:

- `packed` is for models whose layers mix tokens only through attention. It stores keys and values by token, so prompts
  can branch anywhere. `packed_attention` lets it run all new tokens as one row, with no padding, and
  `skip_padding` speeds up the decoding that follows.
- `checkpointed` is for the others, such as models with linear attention. Their state cannot be rewound, so it saves a
  copy of the model's own cache wherever prompts branch.

`trial` chooses between them by comparing their logits with the model's own. `passes` runs the forward passes.
"""
