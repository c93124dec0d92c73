"""Working on several blocks at once."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import numba
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_COUNTING, _LIMIT, _callers = Lock(), ExitStack(), 0
_thread_pools = cache(ThreadpoolController)  # finding the libraries takes longer than a small pass


def in_threads(work: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
    """Map in order with few tasks in flight, which bounds memory and lets an error or Ctrl-C through at once."""
    if len(items) == 1:
        yield work(items[0])
        return
    n_threads = numba.get_num_threads()
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep matrix products from starting threads of their own, which spin on the cores that blocks and JAX need.

    The limit is the whole process's, so the first caller to enter sets it, and the last to leave lifts it.
    """
    global _callers
    with _COUNTING:
        if not _callers:
            _LIMIT.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        _callers += 1
    try:
        yield
    finally:
        with _COUNTING:
            _callers -= 1
            if not _callers:
                _LIMIT.close()
