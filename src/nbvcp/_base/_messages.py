"""Log lines at Scanpy's verbosity, and warnings that point at the caller."""

import inspect
import os
import sys
import traceback
import warnings
from datetime import datetime
from pathlib import Path

from scanpy import logging, settings
from tqdm import tqdm

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_QUIET_SECONDS = 5  # most fits are over by then


def info(message: str) -> datetime:
    """Log a line and return the time."""
    with tqdm.external_write_mode():  # clears the progress counter first
        return logging.info(message)


def finished(start: datetime, message: str) -> None:
    """Log the timed last line of a step."""
    logging.info(f"    finished ({{time_passed}}): {message}", time=start)


def progress() -> tqdm:
    """Return a counter that appears after a while, in a terminal or a notebook but not in a log file."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    watched = interactive and settings.verbosity > 0
    return tqdm(
        bar_format="nbvcp: step {n}, {elapsed}", delay=_QUIET_SECONDS, mininterval=1, leave=False, disable=not watched
    )


def warn(message: str) -> None:
    """Warn at the first line outside the package."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    in_package = [file.startswith(_PACKAGE) for file in files]
    with tqdm.external_write_mode():
        warnings.warn(message, UserWarning, stacklevel=in_package.index(False) + 1)
