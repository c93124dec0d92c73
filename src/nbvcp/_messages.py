"""Log lines at Scanpy's verbosity, and warnings that point at the caller."""

import warnings
from datetime import datetime
from pathlib import Path

from scanpy import logging, settings

_PACKAGE = str(Path(__file__).parent)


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
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE,))
