"""Runs the batches of a job, one after another, in a process that the executor's `Worker` starts and controls."""

import gc
import os
import signal
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

from baselines import METHODS
from baselines.run_context import time_is_short
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS, NeedsFreshProcess, UserError
from harmbench.models.gpus import is_device_error
from harmbench.models.local.reuse import release_private_copies
from harmbench.pipeline.batches import Batch
from harmbench.pipeline.estimates import timings
from harmbench.pipeline.units import merge_options
from harmbench.steps import generate_test_cases as step_1
from harmbench.support.console import deduplicate_messages, print_error
from harmbench.support.job_cache import job_cache
from harmbench.support.meter import meter


def _redirect_output(paths: list[Path]) -> None:
    """Redirect all further output to the first log, and write a pointer to that log in the others."""
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    for other_path in paths[1:]:
        with open(other_path, "a", encoding="utf-8") as log:
            log.write(f"This unit ran in a batch with other units. Their shared log is {paths[0]}\n")
    with open(paths[0], "ab") as shared_log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(shared_log.fileno(), stream.fileno())


def run_batch(batch: Batch, is_first: bool = False) -> int:
    """Run one batch in this process, record its timing, and return its exit status.

    `is_first` says whether this is the first batch of the process. An unexpected exception ends the process.
    """
    options, resources = merge_options(batch.units), batch.units[0].setup
    # A user's own method may have loaded models that only the garbage collector can free.
    if isinstance(options, step_1.Options) and options.method_name not in METHODS and not is_first:
        gc.collect()
    meter.reset()
    release_private_copies()
    start, status = time.monotonic(), 1
    try:
        status = run_step(options, prints_rates=batch.logged)
    except NeedsFreshProcess:
        raise
    except UserError as error:
        print_error(str(error))
    except KeyboardInterrupt:
        # The finished part of an interrupted batch still gives a valid timing.
        status = 0
        raise
    finally:
        kinds = {str(unit.output): unit.kind for unit in batch.units if unit.kind}
        if kinds and (meter.rows or status in (0, EXIT_GAPS)):
            loading = timings.build_load_kind(resources) if is_first else ""
            seconds = time.monotonic() - start
            timings.record_batch(batch.timings_path, kinds, loading, resources.num_gpus, seconds, meter)
    return status


def main() -> int:
    """Receive batches over the connection whose file descriptor is in `sys.argv`, and send back each exit status."""
    signal.signal(signal.SIGUSR1, lambda *_: time_is_short.set())
    os.set_inheritable(int(sys.argv[1]), False)
    is_first = True
    # The original descriptor stays open until the process ends. Otherwise a traceback could be truncated.
    connection = Connection(os.dup(int(sys.argv[1])))
    with job_cache(), ExitStack() as stack:
        while True:
            try:
                batch = Batch.from_json(connection.recv())
            except EOFError:
                return 0
            if batch.logged:
                _redirect_output([unit.log_path for unit in batch.units])
            elif is_first:
                # Every batch writes to the same terminal, whereas each log has to be complete by itself.
                stack.enter_context(deduplicate_messages())
            try:
                connection.send(run_batch(batch, is_first))
            except Exception as error:
                if not is_device_error(error):
                    raise
                print_error(str(error) if isinstance(error, UserError) else f"A GPU has failed: {error}")
                return EXIT_BAD_GPU
            is_first = False


if __name__ == "__main__":
    run_command(main)
