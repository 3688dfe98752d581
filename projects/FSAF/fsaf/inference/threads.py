"""Decoding, resizing and drawing beside the model. The libraries release Python's lock for them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import takewhile
from queue import SimpleQueue

THREADS = min(8, max(1, (os.cpu_count() or 1) // 2))


def map_ahead[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in threads. Unlike `Executor.map`, it takes only a few items ahead of its results."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_beside[T, U](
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


def map_as_they_come[T, U](
    function: Callable[[T], U], items: Iterable[T], may_change: Callable[[T], bool], ahead: int
) -> Iterator[list[U]]:
    """`map` in runs: each has the items that came while the caller was busy, and at least one.

    A thread takes the items, so a source that is slow or silent holds no result back.

    Args:
        may_change: whether the source may reuse this item, which is then mapped before the next.
    """
    pending: SimpleQueue[Future[U] | None] = SimpleQueue()
    room, stopped = threading.Semaphore(ahead), threading.Event()

    def take() -> None:
        try:
            for item in items:
                pending.put(future := pool.submit(function, item))
                if may_change(item):
                    wait([future])
                room.acquire()
                if stopped.is_set():
                    break
        except BaseException as error:
            failed: Future[U] = Future()
            failed.set_exception(error)
            pending.put(failed)
        pending.put(None)

    with ThreadPoolExecutor(THREADS) as pool:
        (taker := threading.Thread(target=take, daemon=True)).start()
        try:
            while True:
                futures = [pending.get() for _ in range(max(1, pending.qsize()))]
                whole = list(takewhile(lambda x: x and not x.exception(), futures))
                room.release(len(futures))
                yield [future.result() for future in whole if future]
                if len(whole) < len(futures):
                    if last := futures[len(whole)]:
                        last.result()  # raises its error, after the results before it
                    return
        finally:
            stopped.set()
            room.release()
            taker.join(1)  # so that the caller may close the source
