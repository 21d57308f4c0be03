"""How every command ends."""

import atexit
import gc
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from harmbench.errors import UserError
from harmbench.support.console import complain
from harmbench.support.secrets import redact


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
