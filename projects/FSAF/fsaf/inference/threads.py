"""Decoding, resizing and drawing beside the model. The libraries release Python's lock for them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

THREADS = min(8, max(1, (os.cpu_count() or 1) // 2))


def map_ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in threads. Unlike `Executor.map`, it takes only a few items ahead of its results."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_beside(
    stream: Callable[[Iterator[T]], Iterator[U]], items: Iterable[T]
) -> Iterator[tuple[T, U]]:
    """Each item with its result, from a function that reads ahead. `tee` would keep 57 more."""
    waiting: deque[T] = deque()

    def remembered() -> Iterator[T]:
        for item in items:
            waiting.append(item)
            yield item

    for result in stream(remembered()):
        yield waiting.popleft(), result
