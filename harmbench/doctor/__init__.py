"""Implements the checks with which `harmbench doctor` tests what a machine can run.

1. `tiny_model` creates a model with random weights, so that nothing has to be downloaded.
2. `model_checks` runs that model on each GPU, on vLLM and in half precision, and compares it with float32.
3. `subprocesses` runs each of those checks in its own process, so that a crash or a hang fails only that check.
4. `machine_checks` tests file locks, the published data, access to the classifier, and SLURM.

A check that passes returns one line that describes what it saw. It raises UserError if it fails, and `Skipped` if
it does not apply. `harmbench.commands.doctor` calls the checks in order, and prints the results.
"""


class Skipped(Exception):
    """Raised when a check does not apply, because the machine does not have what it tests."""
