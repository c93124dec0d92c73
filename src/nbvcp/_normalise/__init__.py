"""Each cell's depth, and the sparse layers that bring cells to one depth. Nothing here knows of a model."""
