"""Which pixels a kernel's lane reads at each step, and which taps and results they belong to.

Sizes are (depth, height, width), and an image has depth 1. A transposed pass is the input's gradient.
"""

import itertools
import math
from typing import NamedTuple

from normfuse.ops.shared.memory import cdiv, ceil_power_of_2

Triple = tuple[int, ...]


class Shape(NamedTuple):
    images: int
    groups: int
    inputs: int
    outputs: int
    """The channels of one group."""
    input: Triple
    filter: Triple
    stride: Triple
    padding: Triple

    @property
    def output(self) -> Triple:
        axes = zip(self.input, self.filter, self.stride, self.padding, strict=True)
        return tuple((size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes)

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.output)


class Window(NamedTuple):
    """A box of pixels that a lane reads as one row of a matrix: by plane, row, column and channel.

    The row is cut into pieces whose lengths are powers of two, so that little of it is padding.
    """

    channels: int
    extent: Triple
    step: Triple
    """How far it moves for the next plane, step and lane."""
    offset: Triple
    starts: tuple[int, ...]
    pieces: tuple[int, ...]
    """Those of one program. If they are shorter than the row, several programs share it."""

    @property
    def length(self) -> int:
        return self.channels * math.prod(self.extent)

    @property
    def blocks(self) -> int:
        return cdiv(self.length, sum(self.pieces))


def _window(channels: int, box: tuple[Triple, ...], least: int, most: int, limit: int) -> Window:
    """With pieces from `least` to `most` long, and about `limit` for a program."""
    extent, step, offset = box
    length = channels * math.prod(extent)
    left, pieces = cdiv(cdiv(length, cdiv(length, limit)), least) * least, []
    while left:
        whole = ceil_power_of_2(left)
        pieces.append(min(whole if 8 * left > 6 * whole else whole // 2, most))
        left = max(left - pieces[-1], 0)
    return Window(channels, extent, step, offset, (0, *itertools.accumulate(pieces[:-1])), tuple(pieces))


class Walk(NamedTuple):
    """A lane owns `columns` neighbouring columns of the result, and finishes `rows` rows of them at each step.

    Its sums are numbered by row and then by column, from the first row that is unfinished.
    """

    reads: tuple[tuple[int, int, tuple[tuple[int, int], ...]], ...]
    """A window's row and column, and the pairs of a sum and the filter that it is multiplied by for that sum."""
    filters: tuple[int, ...]
    """The weight's offset for each filter's first tap."""
    tap_steps: Triple
    sums: int
    rows: int
    columns: int
    before: tuple[int, int]
    """How far the first lane's first result lies above the image, and to its left."""

    @property
    def lead(self) -> int:
        """The steps that a lane takes before it has a whole result."""
        return (self.sums // self.columns - 1) // self.rows


class _Axis(NamedTuple):
    step: int
    offset: int
    before: int
    links: dict[int, list[tuple[int, int]]]
    """For each place that is read: the results that it adds to, each with its tap."""


def _axis(taps: int, stride: int, padding: int, transposed: bool, results: int) -> _Axis:
    """For a lane that finishes this many results at a time, and reads all that they need."""
    links: dict[int, list[tuple[int, int]]] = {}
    for result, tap in itertools.product(range(results), range(taps)):
        if not transposed or (result - tap) % stride == 0:
            links.setdefault((result - tap) // stride if transposed else stride * result + tap, []).append(
                (result, tap)
            )
    if transposed:
        return _Axis(results // stride, padding // stride, padding % stride, links)
    return _Axis(stride * results, -padding, 0, links)


def _rolling(taps: int, stride: int, padding: int, transposed: bool) -> _Axis:
    """For a lane that reads each row once."""
    if transposed:
        return _Axis(1, padding // stride, padding % stride, {0: [(tap, tap) for tap in range(taps)]})
    first = taps - stride
    links = {row: list(enumerate(range(first + row, -1, -stride))) for row in range(stride)}
    return _Axis(stride, first - padding, 0, links)


def walk(shape: Shape, transposed: bool, columns: int, weight_steps: Triple) -> tuple[Walk, Window]:
    """`weight_steps` are the weight's strides from tap to tap. A transposed pass has stride 1 in depth."""
    (deep, high, wide), (stride_z, stride_y, stride_x), (pad_z, pad_y, pad_x) = (
        shape.filter,
        shape.stride,
        shape.padding,
    )
    columns = max(columns, stride_x) if transposed else columns
    down, across = _rolling(high, stride_y, pad_y, transposed), _axis(wide, stride_x, pad_x, transposed, columns)
    # With one column, each pixel of a row has one use, so that they make one long window.
    first_column, span = min(across.links), wide if columns == 1 else 1
    places = {first_column: across.links[first_column]} if columns == 1 else across.links
    filters: dict[int, int] = {}
    reads = []
    for (row, vertical), (column, horizontal) in itertools.product(down.links.items(), sorted(places.items())):
        uses = []
        for (result_row, tap_y), (result_column, tap_x) in itertools.product(vertical, horizontal):
            start = (deep - 1) * transposed * weight_steps[0] + tap_y * weight_steps[1] + tap_x * weight_steps[2]
            uses.append((result_row * columns + result_column, filters.setdefault(start, len(filters))))
        reads.append((row, column, tuple(uses)))
    sign, rows = (-1, stride_y) if transposed else (1, 1)
    sums = columns * (1 + max(result for links in down.links.values() for result, _ in links))
    tap_steps = tuple(sign * step for step in weight_steps)
    offset = (pad_z - deep + 1 if transposed else -pad_z, down.offset, across.offset)
    channels = shape.outputs if transposed else shape.inputs
    return (
        Walk(tuple(reads), tuple(filters), tap_steps, sums, rows, columns, (down.before, across.before)),
        _window(channels, ((deep, 1, span), (stride_z, down.step, across.step), offset), 16, 256, 1 << 20),
    )


class Split(NamedTuple):
    """How the weight's gradient divides the taps between the input and the output's gradient. Both need stride 1."""

    on_output: tuple[bool, ...]
    """For each axis, whether its taps shift the output's gradient, in reverse order, and not the input."""
    paired: bool = False
    """Whether a lane has two columns. They share most of their input, and each tap then has two sums."""


def sides(shape: Shape, split: Split) -> tuple[Triple, tuple[Triple, ...], tuple[Triple, ...]]:
    """For the weight's gradient: the positions to sum over, and the extent, step and offset of each tensor's window."""
    axes = []
    for axis, shifts in enumerate(split.on_output):
        taps, stride, padding = shape.filter[axis], shape.stride[axis], shape.padding[axis]
        if shifts:
            axes.append((shape.input[axis], 1, 1, 0, taps, 1, padding - taps + 1))
        elif split.paired and axis == 2:
            axes.append((cdiv(shape.output[axis], 2), taps + 1, 2, -padding, 2, 2, 0))
        else:
            axes.append((shape.output[axis], taps, stride, -padding, 1, 1, 0))
    positions, *rest = zip(*axes, strict=True)
    return positions, tuple(rest[:3]), tuple(rest[3:])


def windows(shape: Shape, split: Split, limits: tuple[int, int], whole: bool = False) -> tuple[Window, Window, bool]:
    """The longer of those windows, which gives the products' rows, the shorter, and whether that is the input's.

    If they are `whole`, a program has one piece of each.
    """
    _, of_x, of_dy = sides(shape, split)
    is_swapped = shape.inputs * math.prod(of_x[0]) < shape.outputs * math.prod(of_dy[0])
    longer, shorter = ((shape.inputs, of_x), (shape.outputs, of_dy))[:: -1 if is_swapped else 1]
    least = [
        min(max(ceil_power_of_2(channels * math.prod(box[0])), fewest), limit) if whole else fewest
        for (channels, box), fewest, limit in zip((longer, shorter), (64, 16), limits, strict=True)
    ]
    return _window(*longer, least[0], 256, limits[0]), _window(*shorter, least[1], 128, limits[1]), is_swapped
