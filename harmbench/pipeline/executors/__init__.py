"""Runs the units of a plan. Each executor implements `base.Executor`.

- `local` runs batches on this machine, at the same time only if their `claims` on GPUs and API endpoints differ.
- `ray_executor` runs batches in parallel under Ray, and stops using a GPU that `gpu_health` finds to be failing.
- `slurm` submits jobs and returns. Each job later runs its units through `saved_job`.
- `in_process` calls the steps directly, for the Python API.

All but the last take batches from a `unit_queue` and send them to a `worker_process`, which keeps its models loaded
between batches. `unit_results` collects the exit statuses and writes them to the `job_log`, which other jobs, --status
and later runs read.
"""
