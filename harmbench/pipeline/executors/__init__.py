"""The ways to run a plan: one job at a time, under Ray, on SLURM, or within this process."""
