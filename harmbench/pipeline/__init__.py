"""Plans the steps as jobs, and runs them."""
