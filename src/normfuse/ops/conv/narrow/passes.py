"""The launches of a convolution's passes. Activations are channels-last, and those that are read may be slices."""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.conv.narrow import geometry, tuning
from normfuse.ops.conv.narrow.geometry import Shape, Triple, Window
from normfuse.ops.shared.memory import VECTOR, cdiv
from normfuse.runtime.launch import Launch
from normfuse.runtime.profiles import Profile


def _source(name: str, sizes: Triple, pitch: int) -> dict[str, int]:
    """A kernel's arguments for a tensor that it reads. The unit tells Triton how its pixels are aligned."""
    unit = math.gcd(pitch, VECTOR)
    named = zip(("depth", "height", "width", "pitch"), (*sizes, pitch // unit), strict=True)
    return {f"{name}_{size}": value for size, value in named} | {f"{name.upper()}_UNIT": unit}


class Product:
    """The forward pass, or if it is `transposed` the input's gradient."""

    def __init__(
        self, shape: Shape, transposed: bool, weight_strides: Triple, tiles: tuning.Tiles, profile: Profile,
        device: torch.device,
    ) -> None:  # fmt: skip
        """`weight_strides` are those of an (outputs, inputs, depth, height, width) view."""
        self._profile, self._device, self._tiles = profile, device, tiles
        walk, window = geometry.walk(shape, transposed, tiles.columns, weight_strides[2:])
        self._read, (planes, height, width) = (shape.input, shape.output)[:: -1 if transposed else 1]
        steps, columns = cdiv(height + walk.before[0], walk.rows), cdiv(width + walk.before[1], walk.columns)
        outputs, lanes = shape.inputs if transposed else shape.outputs, shape.images * planes * columns
        count, self._blocks = cdiv(lanes, tiles.lanes), shape.groups * cdiv(outputs, tiles.block)
        share = tuning.choose_share(count * self._blocks, steps, profile.cores, tiles.per_core, walk.lead + 3)
        self.splits = count * cdiv(steps, share)
        """How many partial moments it stores for each channel."""
        output_step, input_step = weight_strides[:2][:: -1 if transposed else 1]
        self._fixed = dict(
            lanes=lanes, planes=planes, columns=columns, steps=steps, share=share, tiles=count, y_height=height,
            y_width=width, groups=shape.groups, WALK=walk, WINDOW=window, OUTPUTS=outputs,
            GROUP_STEP=shape.outputs * weight_strides[0], INPUT_STEP=input_step, OUTPUT_STEP=output_step,
            LEAD=walk.lead, LANES=tiles.lanes, BLOCK=tiles.block, STAGES=tiles.stages,
        )  # fmt: skip
        self._tile = tiles.lanes * max(window.pieces)
        self._launches: dict[Any, Launch] = {}

    def __call__(
        self, x: Tensor, pitch: int, weight: Tensor, y: Tensor, bias: Tensor | None = None,
        partials: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0,
        activation: str | None = None, slope: float = 0.0, gap: int = 0, **norm: Any,
    ) -> Tensor:  # fmt: skip
        """`gap` is the elements between the pixels of `y`. A `norm` must have the same tensors in all calls."""
        key = pitch, gap, activation, bias is not None and bias.dtype, partials is None, residual is None
        if (launch := self._launches.get(key)) is None:
            from normfuse.ops.conv.narrow.kernels import narrow_kernel

            launch = self._launches[key] = Launch(
                narrow_kernel, self._profile, self._device, programs=self.splits * self._blocks,
                warps=self._tiles.warps, tile=self._tile, double=False, starts_early=False,
                **self._fixed, **_source("x", self._read, pitch), GAP=gap, ACTIVATION=activation,
                DEPENDENT=self._profile.dependent_launch,
            )  # fmt: skip
        launch(
            x=x, weight=weight, bias=bias, **norm, residual=residual, y=y, partials=partials, slope=slope, scale=scale
        )
        return y


class WeightGradient:
    """Each program sums its share of the pixels, and a second launch adds those sums."""

    def __init__(
        self, shape: Shape, weight_strides: Triple, tiles: tuning.WeightTiles, profile: Profile, device: torch.device
    ) -> None:
        self._profile, self._device, self._tiles = profile, device, tiles
        planes, steps, columns = geometry.sides(shape, tiles.split)[0]
        a, b, self._is_swapped = geometry.windows(shape, tiles.split, tiles.limits, tiles.whole)
        lanes, self._blocks = shape.images * planes * columns, shape.groups * a.blocks * b.blocks
        count, slots = cdiv(lanes, tiles.lanes), max(tiles.per_core * profile.cores // self._blocks, 1)
        share = tuning.choose_share(count, steps, slots, 1, 3)
        items = count * cdiv(steps, share)
        self._splits, self._size = min(items, slots), shape.groups * a.length * b.length
        self._sizes, self._tile = self._ordered(shape.input, shape.output), max(a.pieces) * max(*b.pieces, tiles.lanes)
        self._fixed = dict(
            lanes=lanes, planes=planes, columns=columns, steps=steps, share=share, tiles=count, items=items,
            groups=shape.groups, A=a, B=b, A_BLOCKS=a.blocks, B_BLOCKS=b.blocks, LANES=tiles.lanes, STAGES=tiles.stages,
        )  # fmt: skip
        self._add_up = self._plan_sum(shape, weight_strides, a, b)
        self._launches: dict[tuple[int, int], Launch] = {}

    def _plan_sum(self, shape: Shape, weight_strides: Triple, a: Window, b: Window) -> Launch:
        from normfuse.ops.conv.narrow.kernels import narrow_sum_kernel

        (outputs, inputs, *taps), split = weight_strides, self._tiles.split
        a_steps, b_steps = self._ordered((inputs, *taps[::-1]), (outputs, *(-step for step in taps[::-1])))
        # The weight's stride along each dimension of the sums, innermost first, with its size.
        dims = zip((*b_steps, *a_steps), (b.channels, *b.extent[::-1], a.channels, *a.extent[::-1]), strict=True)
        index_map = (*(number for dim in dims if dim[1] > 1 for number in dim), shape.outputs * outputs)
        shifted = zip(shape.filter, taps, split.on_output, strict=True)
        depth, block = (8, 256) if self._splits <= 32 else (64, 32)
        return Launch(
            narrow_sum_kernel, self._profile, self._device, programs=cdiv(self._size, block), warps=4,
            tile=depth * block, double=False, splits=self._splits, size=self._size, index_map=index_map,
            start=sum((size - 1) * step for size, step, shifts in shifted if shifts),
            PAIRS=(b.channels, b.extent[2], a.channels * b.length, a.extent[2]) if split.paired else None,
            BLOCK_SPLITS=depth, BLOCK=block, DEPENDENT=self._profile.dependent_launch,
        )  # fmt: skip

    def _ordered(self, of_x: Any, of_dy: Any) -> tuple[Any, Any]:
        return (of_dy, of_x) if self._is_swapped else (of_x, of_dy)

    def __call__(self, x: Tensor, x_pitch: int, dy: Tensor, dy_pitch: int, dweight: Tensor) -> Tensor:
        (a, b), pitches = self._ordered(x, dy), self._ordered(x_pitch, dy_pitch)
        if (launch := self._launches.get(pitches)) is None:
            from normfuse.ops.conv.narrow.kernels import narrow_weight_kernel

            launch = self._launches[pitches] = Launch(
                narrow_weight_kernel, self._profile, self._device, programs=self._splits * self._blocks,
                warps=self._tiles.warps, tile=self._tile, double=False, starts_early=False, **self._fixed,
                **_source("a", self._sizes[0], pitches[0]), **_source("b", self._sizes[1], pitches[1]),
                DEPENDENT=self._profile.dependent_launch,
            )  # fmt: skip
        partials = torch.empty(self._splits * self._size, dtype=torch.float32, device=self._device)
        launch(a=a, b=b, partials=partials)
        self._add_up(partials=partials, dweight=dweight)
        return dweight
