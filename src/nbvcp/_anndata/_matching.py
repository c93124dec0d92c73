"""A query's genes, matched by name with a reference's."""

import numpy as np
import pandas as pd

from .._base import _messages as messages


def match_genes(query: pd.Index, reference: pd.Index) -> np.ndarray:
    """Return each query gene's position in the reference, or -1. Letter case is ignored where that is unambiguous."""
    if query.equals(reference):
        return np.arange(len(query))
    repeated = query[query.duplicated()].union(reference[reference.duplicated()])
    ambiguous = repeated.intersection(query).intersection(reference)
    if len(ambiguous):
        raise ValueError(
            f"Genes cannot be matched, because names such as {list(ambiguous[:3])} are repeated. "
            "Call `.var_names_make_unique()` on both objects, or use gene IDs."
        )
    source = _unique_matches(query, reference)
    # Some species have genes whose names differ only in case. Those match as they are written, or not at all.
    folded = _unique_matches(query.astype(str).str.casefold(), reference.astype(str).str.casefold())
    by_case = (source < 0) & (folded >= 0)
    if by_case.any():
        first = by_case.argmax()
        example = f"{query[first]!r} as {reference[folded[first]]!r}"
        messages.info(f"    matching {by_case.sum():,} genes in another letter case, such as {example}")
    return np.where(by_case, folded, source)


def _unique_matches(query: pd.Index, reference: pd.Index) -> np.ndarray:
    """Return each query name's position in the reference, or -1 unless both have it exactly once."""
    unique = np.flatnonzero(~reference.duplicated(keep=False))
    among_unique = reference[unique].get_indexer(query)
    matched = (among_unique >= 0) & ~query.duplicated(keep=False)
    source = np.full(len(query), -1)
    source[matched] = unique[among_unique[matched]]
    return source
