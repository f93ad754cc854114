"""How the benchmark reports a user's mistake."""

import contextlib
from collections.abc import Iterator


class BenchError(Exception):
    """A fault that the command line reports in one line."""


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """Reports what the user's code raises in one line. Put no fused model inside: our own bugs need a traceback."""
    try:
        yield
    except BenchError:
        raise
    except Exception as error:
        raise BenchError(f"{name} raised {type(error).__name__}: {str(error).strip()}") from None
