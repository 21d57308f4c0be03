"""Models behind an API: one module per provider, on a shared dispatcher."""
