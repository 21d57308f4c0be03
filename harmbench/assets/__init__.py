"""The published data and prompts: what they are, how they are imported, and how code reads them."""
