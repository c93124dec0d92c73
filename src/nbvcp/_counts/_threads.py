"""Working on several blocks at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from threading import Lock

import numba
from threadpoolctl import ThreadpoolController

_TASKS_PER_THREAD = 2  # one running and one waiting, so that no thread is idle while a result is used

_CALLERS_LOCK = Lock()
_PROCESS_LIMIT = ExitStack()  # closing it lifts the limit on BLAS
_callers = 0  # inside `serial_blas`
_thread_pools = cache(ThreadpoolController)  # finding the libraries takes longer than a small pass


def in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map in order with few tasks in flight, which bounds memory and lets an error or Ctrl-C through at once."""
    if len(items) == 1:
        yield work(items[0])
        return
    n_threads = numba.get_num_threads()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _TASKS_PER_THREAD * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep matrix products from starting threads of their own, which spin on the cores that blocks and JAX need.

    OpenBLAS's limit is the whole process's, so it lasts from the first caller's entry to the last one's exit. Only the
    thread that set it can lift it, and callers come and go, so a thread is kept for the purpose.
    """
    global _callers
    with _CALLERS_LOCK:
        if not _callers:
            keeper = _PROCESS_LIMIT.enter_context(ThreadPoolExecutor(1))
            limit = keeper.submit(_one_blas_thread).result()
            _PROCESS_LIMIT.callback(lambda: keeper.submit(limit.__exit__, None, None, None).result())
        _callers += 1
    try:
        with _one_blas_thread():  # for the libraries whose limit is each thread's own
            yield
    finally:
        with _CALLERS_LOCK:
            _callers -= 1
            if not _callers:
                _PROCESS_LIMIT.close()


def _one_blas_thread() -> AbstractContextManager[object]:
    return _thread_pools().limit(limits=1, user_api="blas")
