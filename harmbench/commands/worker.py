"""The process in which a job's units run, one after another. `executors.ray_task.Worker` starts and drives it."""

import gc
import importlib
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from baselines.run_context import time_is_short
from harmbench.commands.exits import run_command
from harmbench.errors import EXIT_GAPS, NeedsFreshProcess, UserError
from harmbench.models.local.reuse import return_copies
from harmbench.pipeline import timings
from harmbench.support.console import complain
from harmbench.support.keeping import keeping
from harmbench.support.meter import meter


def _log_to(paths: list[str]) -> None:
    """All output goes to the first log from now on. The others say so."""
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    for other in paths[1:]:
        with open(other, "a", encoding="utf-8") as log:
            log.write(f"Done together with other units. Their log is {paths[0]}\n")
    with open(paths[0], "ab") as shared_log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(shared_log.fileno(), stream.fileno())


def carry_out(order: dict[str, Any], is_first: bool = False) -> int:
    """Run one step's script in this process, and return its exit status. A bug ends the process."""
    meter.reset()
    return_copies()
    start, status = time.monotonic(), 1
    try:
        with meter.loading():
            script = importlib.import_module(order["module"])
        status = script.main(order["flags"])
    except NeedsFreshProcess:
        raise
    except UserError as error:
        complain(str(error))
    except KeyboardInterrupt:
        status = 0  # what it got done still says how fast it is
        raise
    finally:
        if order["kinds"] and (meter.rows or status in (0, EXIT_GAPS)):
            loading = order["load_kind"] if is_first else ""
            seconds = time.monotonic() - start
            timings.record(Path(order["timings"]), order["kinds"], loading, order["num_gpus"], seconds, meter)
    return status


def main() -> int:
    signal.signal(signal.SIGUSR1, lambda *_: time_is_short.set())
    os.set_inheritable(int(sys.argv[1]), False)
    is_first = True
    # It stays open until the process ends, or a traceback could be cut short.
    connection = Connection(os.dup(int(sys.argv[1])))
    with keeping():
        while True:
            try:
                order = connection.recv()
            except EOFError:
                return 0
            if order["logs"]:
                _log_to(order["logs"])
            if order["frees_memory"] and not is_first:
                gc.collect()
            connection.send(carry_out(order, is_first))
            is_first = False


if __name__ == "__main__":
    run_command(main)
