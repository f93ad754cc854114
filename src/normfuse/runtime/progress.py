"""A line on the terminal while a call compiles for long."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

DELAY_SECONDS = 3.0
_showing = threading.Lock()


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
