"""Estimates the time, GPU-hours and API calls that a plan needs, for packing, --dry_run and --status.

`job_time` estimates units, model loads and whole jobs. It uses the `timings` that were recorded in the same results
folder. For work that has none, `lower_bound` derives a time from a count of operations and from each `model_size`.
`api_calls` gives an upper bound on API calls.
"""
