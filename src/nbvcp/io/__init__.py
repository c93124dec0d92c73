"""Saving lazily read objects."""

from ._write import write

__all__ = ["write"]
