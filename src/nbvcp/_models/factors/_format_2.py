"""The map of a fit of format 2, as today's."""

import numpy as np

from ..._integration import BatchMap
from ._embedding import Embedding
from ._layout import Layout
from ._state import WORKING_R, Gaussian


def layout_from_format_2(
    old: dict[str, np.ndarray], intercept: np.ndarray, loadings: np.ndarray, bias: np.ndarray
) -> dict[str, object]:
    """Return the fields of `uns` that place new cells. The arrays are of the embedding's genes that are left.

    Format 2 placed a cell given its batch's `bias`. Without it, the cell's factors take up the part of the bias that
    the loadings can express, so the batch's shift takes that out again.
    """
    rate = np.exp(intercept)
    weighted = loadings.T * (rate / (1 + rate / WORKING_R))
    taken_up = np.linalg.solve(weighted @ loadings + np.eye(loadings.shape[1]), weighted @ bias).T
    embedding = Embedding(np.column_stack([old["intercepts"], old["loadings"]]), old["centre"], old["axes"])
    landmarks = old["landmarks"]
    typical_variance = np.broadcast_to(1 - old["resolved"], landmarks.shape)
    points, _ = embedding.coordinates(Gaussian(landmarks, typical_variance))
    n_batches = len(old["shifts"])
    batch_map = BatchMap(
        shift=(old["shifts"] - taken_up).astype(np.float32),
        family=np.zeros(n_batches, np.int32),
        one_population=np.zeros(n_batches, dtype=bool),
        same_genes=np.zeros(n_batches, dtype=bool),
        batch=np.zeros(len(landmarks), np.int32),  # not known, and of no matter without moves
        factors=landmarks,
        points=points,
        moves=np.zeros_like(points),
    )
    return {"anchors": old["anchors"][0], **Layout(old["resolved"], old["metric"], embedding, batch_map).stored()}
