"""Batches brought together where the data show that they hold the same cells. It works on factors, not on counts."""

from ._families import Space
from ._map import BatchMap
from ._mixing import mixing
from ._remarks import remarks
