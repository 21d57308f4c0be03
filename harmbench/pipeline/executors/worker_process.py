"""Starts and controls the worker process that runs batches.

Ray sends this module to its actors by value, so it must not import anything from this project.
"""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

# This shell script kills the child's process group when its standard input closes, which happens however the parent
# ends. It detaches from the parent's process tree, so that Ray's cleanup does not kill it first.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'
_EXIT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def start_with_watchdog(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command, and make sure that neither it nor its child processes outlive the `with` block."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        with subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ):
            try:
                yield process
            except BaseException:
                # The process gets a moment to save its work before the watchdog kills it.
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    process.wait(_EXIT_TIMEOUT_SECONDS)
                raise
    finally:
        process.wait()


def _restrict_to_assigned_gpus(environment: dict[str, str], num_gpus: int) -> dict[str, str]:
    """Return the environment with CUDA_VISIBLE_DEVICES set to the GPUs that Ray assigned to this actor."""
    # Ray does not set the variable for an actor with no GPUs, which could then see all of them.
    return environment | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "") if num_gpus else ""
    }


class Worker:
    """Controls a process that runs batches one after another and keeps its models loaded.

    If the process dies, the next batch starts a new one.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], folder: str | None = None, **streams: Any
    ) -> None:
        """`streams` may redirect the process's stdin, stdout and stderr."""
        self._command = command
        self._options: dict[str, Any] = {"env": environment, "cwd": folder, **streams}
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._stack = contextlib.ExitStack()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        parent_end, child_end = Pipe()
        with child_end:
            command = [*self._command, str(child_end.fileno())]
            process = self._stack.enter_context(
                start_with_watchdog(command, pass_fds=[child_end.fileno()], **self._options)
            )
        return process, parent_end

    def run(self, batch_json: str, while_waiting: Callable[["Worker"], object] | None = None) -> int:
        """Send a batch to the process, wait for it to end, and return its exit status.

        `while_waiting` is called between polls. If it raises, the process is asked to save its work, and is then ended.
        """
        if self._running and self._running[0].poll() is not None:
            self.close()
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(batch_json)
            while not connection.poll(_POLL_SECONDS):
                # A child of the dead process may be holding the connection open.
                if process.poll() is not None:
                    raise EOFError
                if while_waiting:
                    while_waiting(self)
            return connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            return process.returncode or 1
        except BaseException:
            self._running = None
            with self._stack, connection:
                raise

    def warn_of_time_limit(self) -> None:
        """Tell the process that time is short, so that the method saves a checkpoint after every step."""
        if self._running:
            self._running[0].send_signal(signal.SIGUSR1)

    def close(self) -> None:
        """End the process, which frees its GPUs."""
        if self._running:
            (process, connection), self._running = self._running, None
            with self._stack, contextlib.suppress(subprocess.TimeoutExpired):
                connection.close()
                process.wait(_EXIT_TIMEOUT_SECONDS)


class RayWorker(Worker):
    """Runs as a Ray actor, and limits its process to the GPUs that Ray assigned to that actor."""

    def __init__(
        self, command: list[str], environment: dict[str, str], folder: str, num_gpus: int
    ) -> None:
        super().__init__(
            command, _restrict_to_assigned_gpus(environment, num_gpus), folder, stdin=subprocess.DEVNULL
        )

    def list_gpus(self) -> list[str]:
        """Return names that identify the actor's GPUs to a user, such as "GPU 1 of node7"."""
        devices = self._options["env"]["CUDA_VISIBLE_DEVICES"].split(",")
        return [f"GPU {device} of {socket.gethostname()}" for device in devices if device]
