"""What a user sees of compiling: the log, the seconds that it took, and a line on the terminal."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

DELAY_SECONDS = 3.0
log = logging.getLogger("normfuse")
_showing = threading.Lock()


class _Clock(threading.local):
    seconds = 0.0
    """Spent compiling in this thread. Each region takes its own share out."""
    is_running = False


clock = _Clock()


@contextlib.contextmanager
def timed() -> Iterator[None]:
    was_running, clock.is_running, start = clock.is_running, True, time.perf_counter()
    try:
        yield
    finally:
        clock.is_running = was_running
        clock.seconds += 0 if was_running else time.perf_counter() - start


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Only the outermost shows, and only in the first process of a distributed job."""
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("RANK", "0") != "0" or not _showing.acquire(False):
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "normfuse is compiling this model", TimeElapsedColumn()
    line = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    line.add_task("", total=None)
    timer = threading.Timer(DELAY_SECONDS, line.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        line.stop()
        _showing.release()
