"""A clock that is fair to both quantizers."""

import time
from collections.abc import Callable


def seconds_of(work: Callable[[], object]) -> float:
    """The lesser of wall and processor time: other load inflates the first, and idle threads that spin the second."""
    wall, processor = time.perf_counter(), time.process_time()
    work()
    return min(time.perf_counter() - wall, time.process_time() - processor)
