"""Log lines at Scanpy's verbosity, and warnings that point at the caller."""

import inspect
import os
import traceback
import warnings
from datetime import datetime
from pathlib import Path

from scanpy import logging, settings

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def info(message: str) -> datetime:
    """Log a line and return the time."""
    return logging.info(message)


def finished(start: datetime, message: str) -> None:
    """Log the timed last line of a step."""
    logging.info(f"    finished ({{time_passed}}): {message}", time=start)


def talkative() -> bool:
    """Tell whether progress may be shown: at Scanpy's default verbosity, but not when only errors are wanted."""
    return settings.verbosity > 0


def warn(message: str) -> None:
    """Warn at the first line outside the package."""
    ours = [frame.f_code.co_filename.startswith(_PACKAGE) for frame, _ in traceback.walk_stack(inspect.currentframe())]
    warnings.warn(message, UserWarning, stacklevel=ours.index(False) + 1)
