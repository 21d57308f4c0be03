"""Starts a private Ray on loopback, or attaches to a running cluster."""

import atexit
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harmbench.support.errors import UserError
from harmbench.support.files import folder_for_sockets

# Jobs hand their results over in files, so the object store stays nearly empty.
_OBJECT_STORE_BYTES = 100 * 2**20
# Our folder, Ray's session folder and the socket's own name.
_SOCKET_NAME_BYTES = 85


_lasting_session = ExitStack()
atexit.register(_lasting_session.close)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _keep_on_loopback(ray: Any) -> None:
    """Ray reads its loopback variable once, on import, which a user's method may have done already."""
    constants = sys.modules.get("ray._private.ray_constants")
    if not hasattr(constants, "ENABLE_RAY_CLUSTER"):
        raise UserError(
            f"Ray {ray.__version__} cannot be kept off the network.", "Run: pip install ray==2.61.0"
        )
    constants.ENABLE_RAY_CLUSTER = False  # type: ignore[union-attr]


@contextmanager
def ray_session(
    address: str | None, num_cpus: int | None = None, num_gpus: int | None = None, **ray_options: object
) -> Iterator[Any]:
    """Yields the `ray` module, connected. The counts are for a private Ray."""
    with ExitStack() as stack:
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        options: dict[str, Any] = {"address": address}
        if not address:
            parent = folder_for_sockets(_SOCKET_NAME_BYTES)
            home = stack.enter_context(
                tempfile.TemporaryDirectory("", "ray", parent, ignore_cleanup_errors=True)
            )
            # Without this file in HOME, Ray asks cloud metadata addresses where it is, even with statistics off.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            # Workers still have to find the model cache and the downloads.
            stack.enter_context(
                _environment(
                    XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
                )
            )
            # Despite its name, this variable is what keeps Ray on loopback.
            stack.enter_context(_environment(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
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
    """A private Ray for someone else's code, until this process ends. One that is up is left alone."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if not restart:
            return
        sys.modules["ray"].shutdown()
    _lasting_session.close()
    # Their code may print, and may hand over large objects.
    options = {"resources": resources, "log_to_driver": True, "object_store_memory": None}
    home = str(Path.home())
    _lasting_session.enter_context(ray_session(None, num_cpus, None, **options))
    os.environ["HOME"] = home  # Ray's own processes have the other by now
