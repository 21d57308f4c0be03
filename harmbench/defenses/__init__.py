"""A model wrapped in a model. interface.py has the contract, and stack.py builds an entry's defenses."""
