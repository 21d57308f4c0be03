"""What the methods that talk to models share: roles, batching, accounting, prompts, and the PAIR/TAP exchange."""
