"""How every command ends."""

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
    """Exit with `main`'s status. Only a bug gets a traceback."""
    # Importing torch makes millions of lasting objects. Searching them for garbage, then and at exit, takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    interrupted_by = signal.SIGINT

    def terminate(*_: object) -> NoReturn:
        """SIGTERM unwinds as Ctrl-C does, so that locks are freed and jobs are ended."""
        nonlocal interrupted_by
        interrupted_by = signal.SIGTERM
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, terminate)
    # A name or a completion may not fit the terminal's encoding.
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
