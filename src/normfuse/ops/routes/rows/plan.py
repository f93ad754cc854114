"""The launches of a chain along rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.chain import rows
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Declined, Plan, Request, Saved, Takes
from normfuse.ops.layout.form import strides_of
from normfuse.ops.routes.rows import tuning
from normfuse.ops.shared.memory import cdiv, ceil_power_of_2, conform, same_places
from normfuse.ops.shared.registered import dtype_name, like_needed
from normfuse.runtime.launch import ONE_WAVE_BYTES, Launch
from normfuse.runtime.plans import accumulator

_ANY = "layer rms no float32_out rounded modulated activation dtype"
_BRANCH = f"{_ANY} stream branch_scale branch_drop held_bias"
_SUMS, _OTHER_SHARED_BYTES = 4, 4096


class RowsSaved(NamedTuple):
    table: Any
    """Each row's mean and inverse deviation."""
    bias: Any
    """A copy, for an activation's gradient."""


class Steps(NamedTuple):
    reduce: Launch | None
    """Only for a norm's rows that are wider than a tile."""
    apply: Launch
    parameters: Launch | None = None


class RowsPlan(Plan):
    takes = (
        Takes("trailing training", f"{_BRANCH} returns_sum"),
        Takes("trailing training", f"{_BRANCH} fork fork_dtype"),
        Takes("trailing training", f"{_ANY} passes_input"),
    )
    saved_type, description = RowsSaved, "along rows"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        spec, t = self.spec, request.operands
        self.shape = t.x.shape
        self.strides = self.input_strides = strides_of(self.shape, False)
        self.sum_dtype = rows.sum_dtype(t)
        self.norm_dtype = torch.float32 if spec.norm.float32_out else self.sum_dtype
        self.out_dtype = getattr(torch, spec.dtype) if spec.dtype else self.norm_dtype
        self.accumulator, self._has_norm = accumulator(self.sum_dtype), spec.norm.kind != "no"
        self._reads_sum = self._has_norm or spec.activation is not None
        self.saves_sum = spec.returns_sum and self._reads_sum and not request.traced
        self.saves_stream = (self._reads_sum and not self.saves_sum) or request.traced
        self.saves_input = self.saves_stream or (spec.branch_scale and t.branch_scale.requires_grad)
        self._stream_dtype = t.stream.dtype if spec.stream else None
        keeps_bias = self.differentiable and spec.activation is not None and t.bias is not None
        self._bias = (t.bias.shape, t.bias.dtype) if keeps_bias else None
        vectors = {"SCALE": t.branch_scale, "WEIGHT": t.weight, "BIAS": t.bias}
        self._by_sample = {f"{name}_BY_SAMPLE": v is not None and v.dim() == 2 for name, v in vectors.items()}

    @classmethod
    def choose(cls, request: Request) -> Plan | Declined:
        spec, t, plan = request.spec, request.operands, cls(request)
        if not (plan._reads_sum or spec.stream):
            return Declined("there is neither a norm, an activation nor a sum")
        if not plan._has_norm and (t.weight is not None or t.bias is not None):
            return Declined("it has a weight or a bias, and no norm")
        given = [tensor for tensor in t.tensors if tensor is not None]
        if len({(tensor.device, accumulator(tensor.dtype)) for tensor in given}) > 1:
            return Declined("its tensors are on several devices, or only some are float64")
        # The sum then has the strides that eager's would.
        for tensor in (t.x, t.stream) if spec.stream else ():
            if tensor.shape != plan.shape or not same_places(plan.shape, tensor.stride(), plan.strides):
                return Declined("the terms of the sum differ in shape, or are not contiguous")
        shapes = [plan.shape[-1:], *[(plan.shape[0], plan.shape[-1])] * (len(plan.shape) > 2)]
        fits = all(v is None or v.shape in shapes for v in (t.weight, t.bias, t.branch_scale, t.held_bias))
        if not fits or (spec.branch_drop and t.drop_scale.shape != plan.shape[:1]):
            return Declined("a factor or a shift broadcasts in another way")
        return plan

    def build(self) -> None:
        self._columns, self._rows = self.shape[-1], math.prod(self.shape[:-1])
        self._groups = self.shape[0] if any(self._by_sample.values()) else 1
        self._int64 = self.profile.needs_int64(self._rows * self._columns * _SUMS ** (self._groups > 1))
        results = [
            self.out_dtype,
            *[self.sum_dtype] * self.spec.returns_sum,
            *[torch.float16] * bool(self.spec.fork_dtype),
        ]
        self._dtypes = [self.dtype, *filter(None, [self._stream_dtype]), *results]
        self._forward = self._steps(False, {})
        self._backward: dict[tuple[Gradients, bool], Steps] = {}
        if self.differentiable:  # Beyond the profile? Say so now.
            self._plan_backward(Gradients(x=True, weight=True))

    def _scratch(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.accumulator, device=self.device)

    def _partials(self, steps: Steps) -> Tensor | None:
        blocks = cdiv(self._columns, steps.apply.argument("BLOCK"))
        return self._scratch(self._rows, blocks, 2) if steps.reduce else None

    def allocate(self) -> tuple[Any, Saved]:
        table = self._scratch(math.prod(self.shape[:-1]), 2) if self._has_norm and self.differentiable else None
        bias = self._bias and torch.empty(self._bias[0], dtype=self._bias[1], device=self.device)
        return self.new_output(), RowsSaved(table, bias)

    def new_sum(self) -> Tensor | None:
        return self.new_output(self.sum_dtype) if self.spec.returns_sum else None

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        (out, saved), steps = self.allocate(), self._forward
        result = Result(out, self.new_copy(), sum=self.new_sum())
        result = result._replace(moments=self._scratch(0)) if self.spec.passes_input else result
        if saved.bias is not None:
            saved.bias.copy_(t.bias.detach())
        given = {"x": t.x, "stream": t.stream, "branch_scale": t.branch_scale, "drop_scale": t.drop_scale}
        partials = self._partials(steps)
        if steps.reduce:
            steps.reduce(**given, partials=partials)
        steps.apply(
            **given, weight=t.weight, bias=t.bias, partials=partials, table=saved.table, total=result.sum,
            out=result.out, second=result.fork, eps=t.eps, slope=t.slope,
        )  # fmt: skip
        return result, saved

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        spec, key = self.spec, (needs, fork_grad is not None)
        steps = self._backward.get(key) or self._backward.setdefault(key, self._plan_backward(needs))
        # As behind eager's sum, several inputs may get one tensor.
        is_unchanged, is_scaled = not self._reads_sum and fork_grad is None, spec.branch_scale or spec.branch_drop
        known = {grad.dtype: grad} if is_unchanged else {}
        dstream, new_dstream = self._gradient(needs.stream, self._stream_dtype, known)
        dx, new_dx = self._gradient(needs.x, self.dtype, {} if is_scaled else known)
        adds_again = self._reads_sum and t.sum is None
        given = {
            "grad": grad, "fork_grad" if spec.fork else "sum_grad": fork_grad, "total": _dense(t.sum),
            "x": t.x if adds_again or needs.branch_scale else None, "stream": _dense(t.stream) if adds_again else None,
            "branch_scale": _dense(t.branch_scale), "drop_scale": _dense(t.drop_scale), "weight": _dense(t.weight),
            "bias": saved.bias, "table": saved.table, "partials": self._partials(steps), "slope": t.slope,
        }  # fmt: skip
        if steps.reduce:
            steps.reduce(**given)
        sums = steps.parameters and self._scratch(self._groups * steps.apply.argument("splits"), _SUMS, self._columns)
        steps.apply(**given, dx=new_dx, dstream=new_dstream, sums=sums)
        d = Gradients(*like_needed(t.inputs, needs._replace(x=False, stream=False)))
        if steps.parameters:
            steps.parameters(sums=sums, dweight=d.weight, dbias=d.bias, dscale=d.branch_scale, dheld=d.held_bias)
        return d._replace(x=dx, stream=dstream)

    def _gradient(self, is_needed: bool, dtype: Any, known: dict[torch.dtype, Tensor]) -> tuple[Any, Any]:
        """The tensor for it, and the same again if the kernel must write that. A compiler's may share no memory."""
        if not is_needed or (dtype in known and not self.is_registered):
            return known[dtype] if is_needed else None, None
        known[dtype] = self.new_output(dtype)
        return known[dtype], known[dtype]

    def _plan_backward(self, needs: Gradients) -> Steps:
        from normfuse.ops.routes.rows.kernels import rows_parameters_kernel

        wanted = {"DWEIGHT": needs.weight, "DBIAS": needs.bias, "DSCALE": needs.branch_scale, "DHELD": needs.held_bias}
        steps = self._steps(True, {name: bool(value) for name, value in wanted.items()})
        if not any(wanted.values()):
            return steps
        height, width = (64, 32) if self._groups > 1 else (128, 16)
        items = self._groups * _SUMS * cdiv(self._columns, width)
        parameters = self._launch(
            rows_parameters_kernel, programs=min(items, self.profile.max_grid), warps=4, tile=height * width,
            groups=self._groups, splits=steps.apply.argument("splits"), ROWS=height, BLOCK=width,
        )  # fmt: skip
        return steps._replace(parameters=parameters)

    def _steps(self, backward: bool, sums: dict[str, bool]) -> Steps:
        from normfuse.ops.routes.rows import kernels

        spec, profile, group_rows = self.spec, self.profile, self._rows // self._groups
        sizes = [dtype.itemsize for dtype in self._dtypes]
        tiles = tuning.choose_tiles(self._columns, self._has_norm, backward, sum(sizes))
        blocks = cdiv(self._columns, tiles.block)
        programs = min(tiles.programs_per_core * profile.cores, profile.max_grid)
        count = cdiv(group_rows, tiles.rows)
        splits = cdiv(count, cdiv(count, max(programs // (blocks * self._groups), 1)))
        buffers = (profile.shared_memory - _OTHER_SHARED_BYTES) // (tiles.rows * tiles.block * sum(sizes))
        starts_early = splits == count or self._rows * self._columns * self.dtype.itemsize < ONE_WAVE_BYTES
        is_coarse = self.activation == "gelu" and max(sizes) == 2

        def over_rows(phase: str, **sums: bool) -> Launch:
            return self._launch(
                kernels.rows_backward_kernel if backward else kernels.rows_forward_kernel,
                programs=self._groups * splits * blocks, warps=tiles.warps,
                tile=tiles.rows * max(tiles.block, ceil_power_of_2(blocks)), group_rows=group_rows,
                sample_rows=self._rows // self.shape[0] if spec.branch_drop else 1, splits=splits, ROWS=tiles.rows,
                BLOCK=tiles.block, PADDED_BLOCKS=ceil_power_of_2(blocks), VECTOR=min(16 // max(sizes), tiles.block),
                NORM=spec.norm.kind, PHASE=phase, ACTIVATION="coarse_gelu" if is_coarse else self.activation,
                SUM_DTYPE=dtype_name(self.sum_dtype), ROUNDED=spec.norm.rounded, **sums,
                STAGES=min(tiles.stages, 1 + buffers), starts_early=starts_early,
            )  # fmt: skip

        if self._has_norm and blocks > 1:
            return Steps(over_rows("reduce", **dict.fromkeys(sums, False)), over_rows("apply", **sums))
        return Steps(None, over_rows("whole", **sums))

    def _launch(self, kernel: Any, **fixed: Any) -> Launch:
        double = self.accumulator == torch.float64
        return Launch(
            kernel, self.profile, self.device, double=double, **fixed, COLUMNS=self._columns, **self._by_sample,
            INT64=self._int64, DOUBLE=double, DEPENDENT=self.profile.dependent_launch,
        )  # fmt: skip


def _dense(tensor: Tensor | None) -> Tensor | None:
    """A saved tensor may have got other strides, by an assignment to its `.data`."""
    return None if tensor is None else conform(tensor, strides_of(tensor.shape, False))
