"""Convolutions of channels-last images and volumes, as products of windows with a filter that stays on chip.

A **lane** is a row of those products. It stands for a few columns of one plane, and walks down them. The lanes of all
planes and images are numbered one after another, so a tile is full at any width. `geometry.py` says what a lane reads.
What lies outside an image or a window is zero in both operands, so an infinity reaches only the results that it should.
"""

# Triton grows a tuple by assigning a longer one.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from normfuse.ops.routes.batch_norm.kernels_statistics import folded, merge_lanes, store_moments
from normfuse.ops.shared.kernels import INTERPRETED, await_predecessor, load, store, strided, zeros
from normfuse.ops.shared.kernels_activations import activate
from normfuse.ops.shared.kernels_products import across, down, fetch, operand

_COUNTS = ["lanes", "planes", "columns", "steps", "share", "tiles"]


def _sizes(*names: str) -> list[str]:
    return [f"{name}_{size}" for name in names for size in ("depth", "height", "width", "pitch")]


@triton.jit
def _places(lane: tl.tensor, lanes: tl.tensor, planes: tl.tensor, columns: tl.tensor) -> "tl.tuple":
    """Each lane's image, plane and column, and whether there is such a lane."""
    return lane // columns // planes, lane // columns % planes, lane % columns, lane < lanes


@triton.jit
def _read(
    source: "tl.tuple", place: "tl.tuple", row: tl.tensor, SHIFT: tl.constexpr, index: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """The elements `index` of each lane's window, which begins in `row`, and SHIFT columns to the right."""
    pointer, depth, height, width, pitch = source
    image, plane, column, live = place
    pixel = index // W.channels
    z = plane * W.step[0] + W.offset[0] + pixel // (W.extent[1] * W.extent[2])
    y = pixel // W.extent[2] % W.extent[1] if W.extent[1] > 1 else 0
    x = column * W.step[2] + W.offset[2] + SHIFT + pixel % W.extent[2]
    inside = live & (index < W.channels * W.extent[0] * W.extent[1] * W.extent[2])
    inside = inside & (z >= 0) & (z < depth) & (x >= 0) & (x < width)
    offsets = (((image * depth + z) * height + y) * width + x) * pitch + index % W.channels
    return fetch(pointer + row * width * pitch, offsets, inside & ((row + y >= 0) & (row + y < height)))


@triton.jit
def _in_registers(value: tl.tensor) -> tl.tensor:
    """The value, after an instruction that Triton cannot see through, and that ptxas removes."""
    if not INTERPRETED:
        PACK: tl.constexpr = 32 // value.dtype.primitive_bitwidth
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=True, pack=PACK)
    return value


@triton.jit(do_not_specialize=[*_COUNTS, *_sizes("x"), "y_height", "y_width"])
def narrow_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, mean: tl.tensor,
    variance: tl.tensor, residual: tl.tensor, y: tl.tensor, partials: tl.tensor, eps: tl.tensor, slope: tl.tensor,
    scale: tl.tensor, lanes: tl.tensor, planes: tl.tensor, columns: tl.tensor, steps: tl.tensor, share: tl.tensor,
    tiles: tl.tensor, x_depth: tl.tensor, x_height: tl.tensor, x_width: tl.tensor, x_pitch: tl.tensor,
    y_height: tl.tensor, y_width: tl.tensor, groups: tl.tensor, X_UNIT: tl.constexpr, GAP: tl.constexpr,
    WALK: tl.constexpr, WINDOW: tl.constexpr, OUTPUTS: tl.constexpr, GROUP_STEP: tl.constexpr,
    INPUT_STEP: tl.constexpr, OUTPUT_STEP: tl.constexpr, LEAD: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr, STAGES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """`y = activation(norm(convolution + bias) * scale + residual)`. `partials` gets its moments, for batch norm.

    A program has BLOCK channels of one group, for `share` steps of a tile of lanes.
    """
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    PIECES: tl.constexpr = len(WINDOW.pieces)
    DONE: tl.constexpr = WALK.rows * WALK.columns
    group, split = tl.program_id(0) // BLOCKS % groups, tl.program_id(0) // BLOCKS // groups
    own = across(tl.program_id(0) % BLOCKS * BLOCK, BLOCK)
    channel, exists, first = group * OUTPUTS + own, own < OUTPUTS, split // tiles * share
    place = _places(down(split % tiles * LANES, LANES), lanes, planes, columns)
    image, plane, column, live = place
    source = (x + group * WINDOW.channels, x_depth, x_height, x_width, x_pitch * X_UNIT)
    await_predecessor(DEPENDENT)
    filters = ()
    for which in tl.static_range(len(WALK.filters) * PIECES):
        index = down(WINDOW.starts[which % PIECES], WINDOW.pieces[which % PIECES])
        pixel = index // WINDOW.channels
        taps = pixel // WINDOW.extent[2] * WALK.tap_steps[0] + pixel % WINDOW.extent[2] * WALK.tap_steps[2]
        taps += WALK.filters[which // PIECES] + index % WINDOW.channels * INPUT_STEP
        present = (pixel < WINDOW.extent[0] * WINDOW.extent[2]) & exists
        filters += (fetch(weight + group * GROUP_STEP, taps + own * OUTPUT_STEP, present),)
    if eps is not None:
        factor, added = folded(bias, gamma, beta, mean, variance, eps, channel, exists)
    elif bias is not None:
        added = operand(load(bias, channel, exists, False), y.dtype.element_ty).to(tl.float32)
    zero, count = zeros(LANES, BLOCK, False), zeros(LANES, 1, False)
    centre, m2, carried = zero, zero, ()
    for _ in tl.static_range(WALK.sums - DONE):
        carried += (zero,)
    for step in tl.range(first - LEAD, tl.minimum(first + share, steps), num_stages=STAGES):
        sums = carried
        for _fresh in tl.static_range(DONE):
            sums += (zero,)
        for number in tl.static_range(len(WALK.reads) * PIECES):
            sums = _add_products(sums, filters, source, place, step, number // PIECES, number % PIECES, WALK, WINDOW)
        for number in tl.static_range(DONE):
            row = step * WALK.rows + number // WALK.columns - WALK.before[0]
            at = column * WALK.columns + number % WALK.columns - WALK.before[1]
            done = live & (at >= 0) & (at < y_width) & ((step >= first) & (row >= 0) & (row < y_height))
            place_in_y = ((image * planes + plane) * y_height + row) * y_width + at
            offsets = place_in_y * groups * OUTPUTS + channel
            if eps is not None:
                value = tl.fma(sums[number], factor, added)
            else:
                value = sums[number] if bias is None else sums[number] + added
            if residual is not None:
                value = value * scale + load(residual, offsets, done & exists, False)
            value = operand(activate(value, slope, ACTIVATION), y.dtype.element_ty)
            store(y, offsets + place_in_y * GAP if GAP else offsets, value, done & exists)
            # Welford's update in every lane. With one column, the lanes that exist share their count.
            if partials is not None:
                if WALK.columns > 1:
                    count += done.to(tl.float32)
                    delta = tl.where(done, value.to(tl.float32) - centre, 0)
                    centre += delta * (1 / tl.maximum(count, 1))
                    m2 += delta * tl.where(done, value.to(tl.float32) - centre, 0)
                elif step >= first:
                    change = value.to(tl.float32) - centre
                    centre += change * (1 / (step - first + 1))
                    m2 += change * (value.to(tl.float32) - centre)
        # If a product were still running while the sums change places, ptxas would wait after each of its instructions.
        carried = ()
        for number in tl.static_range(WALK.sums - DONE):
            carried += (_in_registers(sums[DONE + number]),)
    if partials is not None:
        channels = groups * OUTPUTS
        if WALK.columns == 1:
            count += tl.where(live, tl.minimum(share, steps - first), 0)
            centre, m2 = tl.where(live, centre, 0), tl.where(live, m2, 0)
        store_moments(
            partials, split, tl.where(exists, channel, channels), channels, merge_lanes(count, centre, m2, False)
        )


@triton.jit
def _add_products(
    sums: "tl.tuple", filters: "tl.tuple", source: "tl.tuple", place: "tl.tuple", step: tl.tensor, READ: tl.constexpr,
    PIECE: tl.constexpr, WALK: tl.constexpr, W: tl.constexpr,
) -> "tl.tuple":  # fmt: skip
    row = step * W.step[1] + W.offset[1] + WALK.reads[READ][0]
    # Hopper then reads the pixels from shared memory once, and not for each product.
    pixels = _in_registers(_read(source, place, row, WALK.reads[READ][1], across(W.starts[PIECE], W.pieces[PIECE]), W))
    for use in tl.static_range(len(WALK.reads[READ][2])):
        sums = _add_product(
            sums, WALK.reads[READ][2][use][0], pixels, filters[WALK.reads[READ][2][use][1] * len(W.pieces) + PIECE]
        )
    return sums


@triton.jit
def _add_product(sums: "tl.tuple", WHICH: tl.constexpr, left: tl.tensor, right: tl.tensor) -> "tl.tuple":
    return sums[:WHICH] + (tl.dot(left, right, sums[WHICH]),) + sums[WHICH + 1 :]


@triton.jit(do_not_specialize=[*_COUNTS, "items", *_sizes("a", "b")])
def narrow_weight_kernel(
    a: tl.tensor, b: tl.tensor, partials: tl.tensor, lanes: tl.tensor, planes: tl.tensor, columns: tl.tensor,
    steps: tl.tensor, share: tl.tensor, tiles: tl.tensor, items: tl.tensor, a_depth: tl.tensor, a_height: tl.tensor,
    a_width: tl.tensor, a_pitch: tl.tensor, b_depth: tl.tensor, b_height: tl.tensor, b_width: tl.tensor,
    b_pitch: tl.tensor, groups: tl.tensor, A_UNIT: tl.constexpr, B_UNIT: tl.constexpr, A: tl.constexpr,
    B: tl.constexpr, A_BLOCKS: tl.constexpr, B_BLOCKS: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the outer products of two tensors' windows. An item is `share` steps of a tile, and programs take turns."""
    TALL: tl.constexpr = len(A.pieces)
    WIDE: tl.constexpr = len(B.pieces)
    A_LENGTH: tl.constexpr = A.channels * A.extent[0] * A.extent[1] * A.extent[2]
    B_LENGTH: tl.constexpr = B.channels * B.extent[0] * B.extent[1] * B.extent[2]
    a_first = tl.program_id(0) % A_BLOCKS * (A.starts[TALL - 1] + A.pieces[TALL - 1])
    b_first = tl.program_id(0) // A_BLOCKS % B_BLOCKS * (B.starts[WIDE - 1] + B.pieces[WIDE - 1])
    part = tl.program_id(0) // (A_BLOCKS * B_BLOCKS)
    a_source = (a + part % groups * A.channels, a_depth, a_height, a_width, a_pitch * A_UNIT)
    b_source = (b + part % groups * B.channels, b_depth, b_height, b_width, b_pitch * B_UNIT)
    sums = ()
    for which in tl.static_range(TALL * WIDE):
        sums += (zeros(A.pieces[which // WIDE], B.pieces[which % WIDE], False),)
    await_predecessor(DEPENDENT)
    for item in range(part // groups, items, tl.num_programs(0) // (A_BLOCKS * B_BLOCKS) // groups):
        # Before Hopper, Triton would not pipeline a load that is then transposed.
        a_place = _places(across(item % tiles * LANES, LANES), lanes, planes, columns)
        b_place, first = _places(down(item % tiles * LANES, LANES), lanes, planes, columns), item // tiles * share
        for step in tl.range(first, tl.minimum(first + share, steps), num_stages=STAGES):
            rights = ()
            for number in tl.static_range(WIDE):
                index = across(b_first + B.starts[number], B.pieces[number])
                rights += (_read(b_source, b_place, step * B.step[1] + B.offset[1], 0, index, B),)
            for number in tl.static_range(TALL):
                index = down(a_first + A.starts[number], A.pieces[number])
                left = _read(a_source, a_place, step * A.step[1] + A.offset[1], 0, index, A)
                for other in tl.static_range(WIDE):
                    sums = _add_product(sums, number * WIDE + other, left, rights[other])
    for number in tl.static_range(TALL * WIDE):
        row = down(a_first + A.starts[number // WIDE], A.pieces[number // WIDE])
        column = across(b_first + B.starts[number % WIDE], B.pieces[number % WIDE])
        offsets = (part * A_LENGTH + row) * B_LENGTH + column
        tl.store(partials + offsets, sums[number], (row < A_LENGTH) & (column < B_LENGTH))


@triton.jit(do_not_specialize=["splits", "start"])
def narrow_sum_kernel(
    partials: tl.tensor, dweight: tl.tensor, splits: tl.tensor, size: tl.tensor, start: tl.tensor,
    index_map: "tl.tuple", PAIRS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the programs' sums in a fixed order, and puts each at its tap.

    PAIRS has the stride and the number of each window's columns, if a tap has a second sum one column on in both.
    """
    index, total = across(tl.program_id(0) * BLOCK, BLOCK), zeros(BLOCK_SPLITS, BLOCK, False)
    is_tap = index < size
    if PAIRS is not None:
        is_tap = is_tap & (index // PAIRS[0] % PAIRS[1] < PAIRS[1] - 1) & (index // PAIRS[2] % PAIRS[3] < PAIRS[3] - 1)
    await_predecessor(DEPENDENT)
    for first in tl.range(0, splits, BLOCK_SPLITS, num_stages=3):
        split = down(first, BLOCK_SPLITS)
        total += load(partials, split * size + index, (split < splits) & (index < size), False)
        if PAIRS is not None:
            second = index + (PAIRS[0] + PAIRS[2])
            total += load(partials, split * size + second, (split < splits) & (second < size), False)
    store(dweight, start + strided(index, index_map), tl.sum(total, 0)[None, :], is_tap)
