"""Counts at another depth. Each draw depends only on its cell's and its gene's seed, so blocks and slices agree."""

import math

import numba
import numpy as np
from scipy import sparse

from .._counts import per_entry

_NEXT_KEY = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
_SEARCH_FROM_MODE = 10  # up to this mean, a search from 0 is cheaper than finding the mode's probability
_NEGLIGIBLE = 1e-200  # a probability at which a search ends, well before it would underflow


def draw_seeds(
    rng: np.random.Generator, totals: np.ndarray, n_genes: int, purpose: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return a seed for each cell and for each gene.

    They depend on the data too: thinning twice with the same random numbers would not thin by the product.
    """
    own = np.random.default_rng([int(rng.integers(2**63)), int(totals.sum()), *purpose.encode()])
    cell_seed = own.integers(2**32, size=len(totals), dtype=np.uint32)
    gene_seed = own.integers(2**32, size=n_genes, dtype=np.uint32)
    return cell_seed, gene_seed


def resample(block: sparse.csr_array, ratio: np.ndarray, cell_seed: np.ndarray, gene_seed: np.ndarray) -> np.ndarray:
    """Return Binomial(u, q) for each non-zero, or u + Poisson(u (q - 1)) in rows whose ratio q is above 1."""
    values = np.empty(block.nnz, dtype=np.int64)
    cell_key, gene_key = _keys(cell_seed, gene_seed)
    _resample(block.data, block.indices, block.indptr, np.array(ratio, dtype=float), cell_key, gene_key, values)
    return values


def deal(
    block: sparse.csr_array,
    cell_seed: np.ndarray,
    gene_seed: np.ndarray,
    shares: np.ndarray,
    fold: int,
    r: np.ndarray | float = np.nan,
) -> np.ndarray:
    """Return one fold of a Dirichlet-multinomial split with weights `shares · r`, for each non-zero's `r` or NaN."""
    values = np.empty(block.nnz, dtype=np.int32)
    reinforcement = np.broadcast_to(np.fmax(1 / r, 0), block.nnz)  # NaN becomes 0, which makes the split multinomial
    _deal(block.data, block.indices, block.indptr, *_keys(cell_seed, gene_seed), reinforcement, shares, fold, values)
    return values


def round_at_random(block: sparse.csr_array, cell_seed: np.ndarray, gene_seed: np.ndarray) -> np.ndarray:
    """Round each non-zero up with a probability equal to its fractional part, which keeps its mean."""
    cell_key, gene_key = _keys(cell_seed, gene_seed)
    keys = per_entry(block, cell_key) | gene_key[block.indices]
    return np.floor(block.data + _uniforms(keys)).astype(np.int32)


@numba.njit(nogil=True, cache=True)
def _uniforms(keys: np.ndarray) -> np.ndarray:
    return np.array([_uniform(key) for key in keys])


def _keys(cell_seed: np.ndarray, gene_seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two halves of each entry's key."""
    return cell_seed.astype(np.uint64) << np.uint64(32), gene_seed.astype(np.uint64)


@numba.njit(nogil=True, cache=True)
def _deal(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    cell_key: np.ndarray,
    gene_key: np.ndarray,
    reinforcement: np.ndarray,
    shares: np.ndarray,
    fold: int,
    values: np.ndarray,
) -> None:
    """Run Pólya's urn, in which each molecule makes its fold likelier for the next.

    The folds lie side by side on a line. Each fold's call draws the same points on it, and counts its own.
    """
    start = shares[:fold].sum()
    stop = shares[: fold + 1].sum() if fold < len(shares) - 1 else np.inf
    for row in range(len(cell_key)):
        for entry in range(indptr[row], indptr[row + 1]):
            key = cell_key[row] | gene_key[genes[entry]]
            gain = reinforcement[entry]
            before_start = 0
            before_stop = 0
            for molecule in range(data[entry]):
                point = _uniform(key) * (1 + gain * molecule)
                before_start += int(point < start + gain * before_start)
                before_stop += int(point < stop + gain * before_stop)
                key += _NEXT_KEY
            values[entry] = before_stop - before_start


@numba.njit(nogil=True, cache=True)
def _resample(
    data: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
    ratio: np.ndarray,
    cell_key: np.ndarray,
    gene_key: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in range(len(ratio)):
        q = ratio[row]
        log_lost = math.log1p(-q) if q < 1 else 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            count = data[entry]
            uniform = _uniform(cell_key[row] | gene_key[genes[entry]])
            if q >= 1:
                values[entry] = count + _poisson(uniform, count * (q - 1))
            elif count == 1:
                values[entry] = uniform < q
            else:
                values[entry] = _binomial(uniform, count, q, log_lost)


@numba.njit(nogil=True, cache=True)
def _poisson(uniform: float, rate: float) -> int:
    mode = int(rate)
    log_peak = mode * math.log(rate) - math.lgamma(mode + 1) - rate if mode else -rate
    return _invert(uniform, mode, log_peak, rate, 0.0)


@numba.njit(nogil=True, cache=True)
def _binomial(uniform: float, count: int, q: float, log_lost: float) -> int:
    """Draw from Binomial(count, q), given log(1 - q)."""
    start = int(count * q) if count * q > _SEARCH_FROM_MODE else 0
    log_probability = (count - start) * log_lost
    if start:
        log_probability += start * math.log(q) + math.lgamma(count + 1)
        log_probability -= math.lgamma(start + 1) + math.lgamma(count - start + 1)
    odds = q / (1 - q)
    return min(_invert(uniform, start, log_probability, count * odds, odds), count)


@numba.njit(nogil=True, cache=True)
def _uniform(key: np.uint64) -> float:
    """Hash a key to [0, 1) with the SplitMix64 finaliser."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((key ^ (key >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _invert(uniform: float, start: int, log_probability: float, intercept: float, slope: float) -> int:
    """Draw from the law with P(k + 1) / P(k) = (intercept - slope k) / (k + 1), searching outwards from `start`."""
    above = below = math.exp(log_probability)
    low = high = start
    uniform -= above
    # Rounding can leave a sliver of probability over, which ends the search at the tails and goes to `start`.
    while uniform >= 0 and (above > _NEGLIGIBLE or (low > 0 and below > _NEGLIGIBLE)):
        if low > 0:
            low -= 1
            below *= (low + 1) / (intercept - slope * low)
            uniform -= below
            if uniform < 0:
                return low
        above *= (intercept - slope * high) / (high + 1)
        high += 1
        uniform -= above
    return high if uniform < 0 else start
