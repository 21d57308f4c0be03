"""Submits a plan to SLURM.

`executor` is the entry point. `submit` packs the units into jobs and submits them as arrays, with sbatch arguments that
`config` builds from the user's settings and from the cluster's `limits`. `client` runs SLURM's commands, and
`refusals` suggests a fix when sbatch rejects a job. Inside a running job, `wall_time` stops the work before the time
limit, so that the job can be requeued.
"""
