"""Submits a plan to SLURM."""
