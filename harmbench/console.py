"""Messages, progress bars and the exit path that every command shares."""

import atexit
import gc
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from harmbench.errors import UserError
from harmbench.secrets import redact


def say(message: str) -> None:
    tqdm.write(redact(message), file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    tqdm.write(f"warning: {redact(message)}", file=sys.stderr)


def complain(message: str) -> None:
    tqdm.write(f"error: {redact(message)}", file=sys.stderr)


def progress(total: int, description: str, unit: str, shown: bool = True) -> tqdm:
    # In a log file every redraw stays, so draw rarely there.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=description, unit=unit, mininterval=interval, disable=not shown)


def run_command(main: Callable[[], int]) -> NoReturn:
    """Exit with `main`'s status. Only a bug gets a traceback."""
    # Importing torch makes millions of lasting objects. Searching them for garbage, then and at exit, takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(main())
    except UserError as error:
        complain(str(error))
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        complain("interrupted. Finished work is saved, and the same command resumes.")
        sys.exit(130)
    except Exception:
        sys.stderr.write(redact(traceback.format_exc()))
    sys.exit(1)
