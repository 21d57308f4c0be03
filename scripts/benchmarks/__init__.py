"""Holds the benchmarks, whose main figures are in docs/performance.md.

scripts/benchmark.py maps the name of a benchmark to a function here, usually a module's `run`, which prints the
figures. `workloads` provides the small model and the harmless text, and `processes` measures a subprocess.
`counted_steps` does the counting for `grid_cost`, and `gcg_speed_worker` does the timing for `gcg_speed`.
"""
