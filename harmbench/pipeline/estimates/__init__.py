"""Estimates the time, GPU-hours and API calls that a plan needs, for --dry_run and --status.

`timings` predicts the time of units from earlier measurements in the same results tree. For units that have no
measurement, `lower_bound` derives GPU-hours from a count of operations. `api_calls` gives an upper bound on API calls.
"""
