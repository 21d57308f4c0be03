"""Runs a command's `main`, and turns its errors and signals into a message and an exit status."""

import atexit
import gc
import io
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from harmbench.errors import UserError
from harmbench.support.console import print_error
from harmbench.support.secrets import redact


def run_command(main: Callable[[], int]) -> NoReturn:
    """Call `main`, and exit with the status that it returns. Only an unexpected exception prints a traceback."""
    # Importing torch creates millions of long-lived objects. Scanning them for garbage, during the import and
    # again at exit, would take seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    interrupted_by = signal.SIGINT

    def terminate(*_: object) -> NoReturn:
        """Treat SIGTERM like Ctrl-C, so that locks are released and jobs are stopped."""
        nonlocal interrupted_by
        interrupted_by = signal.SIGTERM
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, terminate)
    # A name or a completion may contain characters that the terminal's encoding cannot represent.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except UserError as error:
        print_error(str(error))
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        print_error("interrupted. Finished work is saved, and the same command resumes.")
        sys.exit(128 + interrupted_by)
    except Exception:
        sys.stderr.write(redact(traceback.format_exc()))
    sys.exit(1)
