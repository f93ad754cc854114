"""What `verify` returns."""

import collections
import textwrap
from dataclasses import dataclass

from normfuse.graph.report import WIDTH, table, wrapped
from normfuse.verification.comparison import Comparison, relative

_MOST_LISTED = 6
_NOISY = 0.25


@dataclass(frozen=True)
class Timing:
    """Of forward and backward, with no optimizer."""

    milliseconds: float
    peak_bytes: int
    """Beyond what was allocated before the step."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a fused call gives eager's results. It prints as a table, and is true if `ok`."""

    comparisons: tuple[Comparison, ...]
    against: str
    """What the errors are measured against: "float64", "float32" or "eager"."""
    replayed: bool = False
    option: str | None = None
    """The option of `fuse` that removes the difference when it is False."""
    module: str | None = None
    """The name of the innermost module with which the difference goes."""
    eager: Timing | None = None
    fused: Timing | None = None
    peak_bytes: int | None = None
    """The most GPU memory that `verify` itself allocated."""
    notes: tuple[str, ...] = ()

    @property
    def differences(self) -> list[Comparison]:
        return [one for one in self.comparisons if one.problem]

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def errors(self) -> dict[str, tuple[float, float]]:
        """For the outputs, the gradients and the buffers: the fused error and eager's, relative to their norm."""
        return {part: relative(rows) for part, rows in self._parts().items()}

    def _parts(self) -> dict[str, list[Comparison]]:
        parts = collections.defaultdict(list)
        for one in self.comparisons:
            parts[one.part].append(one)
        return parts

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        wrong, through = self.differences, ", through the first replay" * self.replayed
        head = f"FAILED: {len(wrong)} of {len(self.comparisons)} tensors differ from eager's"
        rows = [(f"against {self.against}", "tensors", "differ", "fused error", "eager's error")]
        for part, some in self._parts().items():
            counts = len(some), sum(bool(one.problem) for one in some)
            rows.append((part, *map(str, counts), *(f"{error:.1e}" for error in relative(some))))  # type: ignore[arg-type]
        lines = [head if wrong else f"OK: {len(self.comparisons)} tensors are as accurate as eager's{through}", ""]
        lines += table(rows)
        for one in wrong[:_MOST_LISTED]:
            lines += [""] * (one is wrong[0]) + wrapped(f"{one.part:11}", f"{one.name}: {one.problem}")
        lines += [f"and {len(wrong) - _MOST_LISTED} more"] * (len(wrong) > _MOST_LISTED)
        if self.eager and self.fused:
            times = [
                (
                    name,
                    f"{one.milliseconds:.2f}",
                    f"{self.eager.milliseconds / one.milliseconds:.2f}x",
                    _gib(one.peak_bytes),
                )
                for name, one in (("eager", self.eager), ("fused", self.fused))
            ]
            lines += ["", *table([("", "step ms", "speed", "peak GiB"), *times])]
        notes = [*self.notes, *(_noisy(part, eager) for part, (_, eager) in self.errors.items() if eager > _NOISY)]
        notes += [f"verify itself took up to {_gib(self.peak_bytes)} GiB."] if self.peak_bytes else []
        return "\n".join(
            [*lines, *[""] * bool(notes), *(line for note in notes for line in textwrap.wrap(note, WIDTH))]
        )


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f}"


def _noisy(part: str, error: float) -> str:
    return (
        f"Rounding alone moves eager's {part} by {error:.0%}, so only a gross fault would show in them. With trained "
        "weights, or in float32, the check is sharper."
    )
