"""The process in which a job's units run, one after another. `executors.ray_task.Worker` starts and drives it."""

import gc
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from baselines import METHODS
from baselines.run_context import time_is_short
from harmbench.commands.exits import run_command
from harmbench.commands.steps import run_step
from harmbench.errors import EXIT_BAD_GPU, EXIT_GAPS, NeedsFreshProcess, UserError
from harmbench.models.gpus import is_device_fault
from harmbench.models.local.reuse import return_copies
from harmbench.pipeline.batches import Batch
from harmbench.pipeline.estimates import timings
from harmbench.pipeline.units import merge_options
from harmbench.steps import generate_test_cases as step_1
from harmbench.support.console import print_error
from harmbench.support.job_cache import job_cache
from harmbench.support.meter import meter


def _log_to(paths: list[Path]) -> None:
    """All output goes to the first log from now on. The others say so."""
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    for other in paths[1:]:
        with open(other, "a", encoding="utf-8") as log:
            log.write(f"Done together with other units. Their log is {paths[0]}\n")
    with open(paths[0], "ab") as shared_log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(shared_log.fileno(), stream.fileno())


def carry_out(task: Batch, is_first: bool = False) -> int:
    """Run one step in this process, and return its exit status. A bug ends the process."""
    options, setup = merge_options(task.units), task.units[0].setup
    # A user's own method may have loaded models that only the collector can free.
    if isinstance(options, step_1.Options) and options.method_name not in METHODS and not is_first:
        gc.collect()
    meter.reset()
    return_copies()
    start, status = time.monotonic(), 1
    try:
        status = run_step(options)
    except NeedsFreshProcess:
        raise
    except UserError as error:
        print_error(str(error))
    except KeyboardInterrupt:
        status = 0  # what it got done still says how fast it is
        raise
    finally:
        kinds = {str(unit.output): unit.kind for unit in task.units if unit.kind}
        if kinds and (meter.rows or status in (0, EXIT_GAPS)):
            loading = timings.load_kind(setup) if is_first else ""
            seconds = time.monotonic() - start
            timings.record(task.timings_path, kinds, loading, setup.num_gpus, seconds, meter)
    return status


def main() -> int:
    signal.signal(signal.SIGUSR1, lambda *_: time_is_short.set())
    os.set_inheritable(int(sys.argv[1]), False)
    is_first = True
    # It stays open until the process ends, or a traceback could be cut short.
    connection = Connection(os.dup(int(sys.argv[1])))
    with job_cache():
        while True:
            try:
                task = Batch.from_json(connection.recv())
            except EOFError:
                return 0
            if task.logged:
                _log_to([unit.log_path for unit in task.units])
            try:
                connection.send(carry_out(task, is_first))
            except Exception as error:
                if not is_device_fault(error):
                    raise
                print_error(str(error) if isinstance(error, UserError) else f"A GPU has failed: {error}")
                return EXIT_BAD_GPU
            is_first = False


if __name__ == "__main__":
    run_command(main)
