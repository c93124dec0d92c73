"""What a reference says of projected cells: their labels, and whether it has anything like them."""

from ._labels import UNKNOWN, Labelled, Transfer, transfer
