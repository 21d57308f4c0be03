"""Estimates of the time, GPU-hours and API calls that a plan needs."""
