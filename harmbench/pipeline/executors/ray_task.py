"""Runs a job's process. Ray's workers are sent this module by value, so it imports nothing of ours."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

# Kills the job's process group when its input closes, which happens however the worker ends. It leaves
# the worker's own process tree, so that Ray's clean-up does not kill it first.
_WATCHDOG = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") &'
_SECONDS_TO_END = 10
_SECONDS_BETWEEN_LOOKS = 0.25


@contextlib.contextmanager
def watched(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command. Neither it nor anything that it starts outlives this."""
    job = subprocess.Popen(command, start_new_session=True, **options)
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        with subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(job.pid)], stdin=subprocess.PIPE, start_new_session=True, **quiet
        ):
            try:
                yield job
            except BaseException:
                # It gets a moment to save, before the watchdog ends it.
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(job.pid, signal.SIGTERM)
                    job.wait(_SECONDS_TO_END)
                raise
    finally:
        job.wait()


def _with_rays_gpus(environment: dict[str, str], num_gpus: int) -> dict[str, str]:
    # Ray leaves the variable alone for a task with no GPUs, which could then see all of them.
    return environment | {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "") if num_gpus else ""
    }


class Worker:
    """A process that carries out tasks one after another, with its models loaded. One that dies is replaced."""

    def __init__(
        self, command: list[str], environment: dict[str, str], folder: str | None = None
    ) -> None:
        self._command = command
        self._options: dict[str, Any] = {"env": environment, "cwd": folder}
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._stack = contextlib.ExitStack()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        with theirs:
            command = [*self._command, str(theirs.fileno())]
            process = self._stack.enter_context(
                watched(command, pass_fds=[theirs.fileno()], **self._options)
            )
        return process, ours

    def run(self, task: str, while_waiting: Callable[["Worker"], object] | None = None) -> int:
        """Returns the task's exit status. If `while_waiting` raises, the process is asked to save, and ended."""
        if self._running and self._running[0].poll() is not None:
            self.close()
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(task)
            while not connection.poll(_SECONDS_BETWEEN_LOOKS):
                if process.poll() is not None:  # a child of its own may hold the connection open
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

    def warn_of_the_end(self) -> None:
        """Have the method save after every step from now on."""
        if self._running:
            self._running[0].send_signal(signal.SIGUSR1)

    def close(self) -> None:
        """End the process, and so free its GPUs."""
        if self._running:
            (process, connection), self._running = self._running, None
            with self._stack, contextlib.suppress(subprocess.TimeoutExpired):
                connection.close()
                process.wait(_SECONDS_TO_END)


class RayWorker(Worker):
    """As a Ray actor, on the GPUs that Ray has given that."""

    def __init__(
        self, command: list[str], environment: dict[str, str], folder: str, num_gpus: int
    ) -> None:
        super().__init__(command, _with_rays_gpus(environment, num_gpus), folder)
        self._options["stdin"] = subprocess.DEVNULL

    def cards(self) -> list[str]:
        """Its GPUs, by names that a user can find them by."""
        devices = self._options["env"]["CUDA_VISIBLE_DEVICES"].split(",")
        return [f"GPU {device} of {socket.gethostname()}" for device in devices if device]
