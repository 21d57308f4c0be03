"""Starts a private Ray instance on loopback, or connects to a running cluster."""

import atexit
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harmbench.support.errors import UserError
from harmbench.support.files import choose_socket_folder

# Jobs return their results in files, so the object store stays nearly empty.
_OBJECT_STORE_BYTES = 100 * 2**20
# This leaves room for our temporary folder, Ray's session folder and the socket's own name.
_SOCKET_NAME_BYTES = 85


_persistent_session = ExitStack()
atexit.register(_persistent_session.close)


@contextmanager
def _set_environment(**values: str) -> Iterator[None]:
    """Set environment variables within this context, and restore the whole environment afterward."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _keep_on_loopback(ray: Any) -> None:
    """Keep Ray on loopback even if it was imported earlier, for example by a user's method.

    Ray reads the environment variable for this only once, on import.
    """
    constants = sys.modules.get("ray._private.ray_constants")
    if not hasattr(constants, "ENABLE_RAY_CLUSTER"):
        raise UserError(
            f"Ray {ray.__version__} cannot be kept off the network.", "Run: pip install ray==2.61.0"
        )
    constants.ENABLE_RAY_CLUSTER = False  # type: ignore[union-attr]


@contextmanager
def open_ray_session(
    address: str | None, num_cpus: int | None = None, num_gpus: int | None = None, **ray_options: object
) -> Iterator[Any]:
    """Connect to the Ray cluster at `address`, or start a private one if that is None, and yield the `ray` module.

    `num_cpus` and `num_gpus` apply only to a private instance.
    """
    with ExitStack() as stack:
        stack.enter_context(_set_environment(RAY_USAGE_STATS_ENABLED="0"))
        options: dict[str, Any] = {"address": address}
        if not address:
            parent = choose_socket_folder(_SOCKET_NAME_BYTES)
            home = stack.enter_context(
                tempfile.TemporaryDirectory("", "ray", parent, ignore_cleanup_errors=True)
            )
            # Without this file in HOME, Ray queries cloud metadata addresses, even with usage statistics turned off.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            # HOME is about to change, and workers still have to find the model cache and the downloads.
            stack.enter_context(
                _set_environment(
                    XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
                )
            )
            # Despite its name, this variable is what keeps Ray on loopback.
            stack.enter_context(_set_environment(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
            options = {
                "address": "local",
                "num_cpus": num_cpus,
                "num_gpus": num_gpus,
                "include_dashboard": False,
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_temp_dir": home,
            }
        import ray

        if not address:
            _keep_on_loopback(ray)
        stack.callback(ray.shutdown)
        try:
            ray.init(**options | {"logging_level": "warning", "log_to_driver": False} | ray_options)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot {f'reach Ray at {address}' if address else 'start Ray'}: {error}"
            ) from None
        yield ray


def keep_ray_running(num_cpus: int, resources: dict[str, float] | None, restart: bool) -> None:
    """Start a private Ray instance for a user's method, and keep it running until this process ends.

    If Ray is already running, it is left alone unless `restart` is true.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if not restart:
            return
        sys.modules["ray"].shutdown()
    _persistent_session.close()
    # A user's code may print, and may pass large objects.
    options = {"resources": resources, "log_to_driver": True, "object_store_memory": None}
    home = str(Path.home())
    _persistent_session.enter_context(open_ray_session(None, num_cpus, None, **options))
    os.environ["HOME"] = home  # Ray's processes have already started with the temporary HOME.
