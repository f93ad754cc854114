"""The Gram route's launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import activations
from normfuse.ops.chain.operands import Gradients, Operands, Result
from normfuse.ops.chain.plan import Deferred, Plan, Request, Saved, Takes
from normfuse.ops.routes.conv1x1 import tuning
from normfuse.ops.routes.conv1x1.plan import Conv1x1Plan
from normfuse.ops.shared.memory import cdiv
from normfuse.ops.shared.registered import like_needed
from normfuse.runtime.launch import Launch

_VARIANCE_ERROR = 1e-6
"""The relative error of a variance from the Gram matrix, for each unit of `κ = (Σ w² E[x²] + E[y]²) / var(y)`."""


class _Backward(NamedTuple):
    sums: Launch
    parameters: Launch
    factors: Launch
    input_gradient: Launch
    scratch: int


class GramSaved(NamedTuple):
    table: Tensor
    narrowed: Any
    """The weight as the kernels read it, unless it is that already."""
    mask: Any


class GramPlan(Conv1x1Plan):
    takes = (
        Takes("conv batch", "training eval drop_path residual activation fork destination"),
        Takes("conv batch deferred", "training eval"),
        Takes("conv batch adds_deferred residual", "training eval activation fork"),
    )
    name, saved_type = "gram", GramSaved

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.description = "Gram" if self.training else "folded into the product"
        self._masked, self._smooth = activations.is_masked(self.activation), activations.is_smooth(self.activation)
        self.takes_slices = not request.traced
        self._narrows = self.weight_dtype != self.dtype or self.weight_strides[:2] != (self.k, 1)

    def serves(self, request: Request) -> bool:
        return not (self.spec.drop_path and self._smooth)

    def build(self) -> None:
        from normfuse.ops.routes.conv1x1.gram import kernels

        k, n, cores = self.k, self.n, self.profile.cores
        self._table = self.launch(
            kernels.table_kernel, cdiv(n, 16), 4 if k <= 64 else 8,
            KAPPA=torch.finfo(self.dtype).eps / 4 / _VARIANCE_ERROR,
            BLOCK_N=16, BLOCK_K=tuning.covering(k),
        )  # fmt: skip
        self._applies: dict[object, Launch] = {}
        self._backwards: dict[tuple[Gradients, bool, int, int], _Backward] = {}
        if self.training:
            tiles = tuning.gram_tiles(k)
            blocks, size = cdiv(k, tiles.k) ** 2, (k + 1) * k
            splits = tiles.splits(self.rows, blocks, cores)
            self._gram = self.launch(
                kernels.gram_kernel, blocks * splits, tiles.warps,
                splits=splits, BLOCK_ROWS=tiles.rows, BLOCK_K=tiles.k, STAGES=tiles.stages,
            )  # fmt: skip
            block = 32 if k <= 64 else 128
            self._sum = self.launch(kernels.sum_kernel, cdiv(size, block), 8, splits=splits, BLOCK=block)
            self._scratch_size = k + (splits + 1) * size

    def allocate(self, out: Tensor | None = None) -> tuple[Any, Saved]:
        k, n = self.k, self.n
        table = self.scratch(4 * n + ((n + 2) * k + n + 1 if self.training else 0))
        narrowed = self.scratch(n * k, self.dtype) if self._narrows else None
        mask = self.scratch(cdiv(n, 32) * self.rows, torch.int32) if self.differentiable and self._masked else None
        out = self.new_output() if out is None and self.spec.role != "deferred" else out
        return out, GramSaved(table, narrowed, mask)

    def _weight(self, t: Operands, saved: Saved) -> Tensor:
        return saved.narrowed if self._narrows else t.conv_weight

    def forward(self, t: Operands) -> tuple[Result, Saved]:
        out, saved = self.allocate(self.destination(t))
        scratch = self.scratch(self._scratch_size) if self.training else None
        if self.training:
            self._gram(x=t.x, scratch=scratch)
            self._sum(scratch=scratch)
        self._table(
            x=t.x, scratch=scratch, conv_weight=t.conv_weight, conv_bias=t.conv_bias, weight=t.weight, bias=t.bias,
            running_mean=t.running_mean, running_var=t.running_var, counter=t.counter, table=saved.table,
            narrowed=saved.narrowed, momentum=t.momentum, eps=t.eps,
        )  # fmt: skip
        if out is not None:
            other = t.deferred or Deferred(t.residual, None)  # type: ignore[arg-type]
            kind = self.pitch(out) or self.n, 0 if other.conv_weight is None else other.source.shape[1], other.index_map
            apply = self._applies.get(kind) or self._applies.setdefault(kind, self._plan_apply(*kind))
            apply(
                x=t.x, conv_weight=self._weight(t, saved), table=saved.table, residual=other.source,
                shortcut_weight=other.conv_weight, shortcut_table=other.table, out=out, mask_bits=saved.mask,
                drop_scale=t.drop_scale, slope=t.slope,
            )  # fmt: skip
        return Result(out), saved

    def defer(self, t: Operands, saved: Saved) -> Result:
        return Result(self.placeholder(), deferred=Deferred(t.x, saved.table, self._weight(t, saved), self.index_map))

    def accepts(self, deferred: Plan) -> bool:
        fits = deferred.spec.conv is None or tuning.holds_both(self.k, deferred.k)  # type: ignore[attr-defined]
        return fits and super().accepts(deferred)

    def _plan_apply(self, pitch: int, shortcut_k: int, shortcut_index_map: tuple[int, ...]) -> Launch:
        from normfuse.ops.routes.conv1x1.gram.kernels_apply import apply_kernel

        tiles = tuning.apply_tiles(self.k, self.n, self.spec.residual, shortcut_k)
        blocks = cdiv(self.n, tiles.n)
        splits = tiles.splits(self.rows, blocks, self.profile.cores)
        return self.launch(
            apply_kernel, blocks * splits, tiles.warps,
            splits=splits, shortcut_index_map=shortcut_index_map, PITCH=pitch, SHORTCUT_K=shortcut_k,
            BLOCK_ROWS=tiles.rows, BLOCK_N=tiles.n,
            BLOCK_K=tiles.k, SHORTCUT_BLOCK_K=tuning.covering(shortcut_k), STAGES=tiles.stages,
        )  # fmt: skip

    def backward(
        self, grad: Tensor, fork_grad: Tensor | None, t: Operands, saved: Saved, needs: Gradients
    ) -> Gradients:
        forked = fork_grad is not None
        # The mask turns `grad` into `dz` a second time at no cost in traffic. Any other way, `dz` is stored.
        stores_dz = needs.residual or (needs.x and (forked or self._smooth))
        key = (needs, forked, self.pitch(grad) or self.n, self.pitch(fork_grad) or self.n)
        steps = self._backwards.get(key) or self._backwards.setdefault(key, self._plan_backward(*key, stores_dz))
        scratch, dz = self.scratch(steps.scratch), self.new_output() if stores_dz else None
        common = {"scratch": scratch, "conv_weight": self._weight(t, saved), "table": saved.table}
        steps.sums(
            **common, grad=grad, fork_grad=fork_grad, x=t.x, residual=t.residual, mask_bits=saved.mask, stored_dz=dz,
            drop_scale=t.drop_scale, slope=t.slope,
        )  # fmt: skip
        d = Gradients(*like_needed(t.inputs, needs._replace(x=False, residual=False)))
        steps.parameters(**common, dconv_weight=d.conv_weight, dconv_bias=d.conv_bias, dweight=d.weight, dbias=d.bias)
        dx = self.new_input_gradient(t.x) if needs.x else None
        if needs.x:
            factors = self.scratch((self.n + 2 * self.k) * self.k, self.dtype)
            steps.factors(**common, factors=factors)
            steps.input_gradient(
                grad=dz if stores_dz else grad, mask_bits=None if stores_dz else saved.mask, x=t.x, scratch=scratch,
                factors=factors, dx=dx, drop_scale=t.drop_scale, slope=t.slope,
            )  # fmt: skip
        return d._replace(x=dx, residual=dz if needs.residual else None)

    def _plan_backward(self, needs: Gradients, forked: bool, pitch: int, fork_pitch: int, stores_dz: bool) -> _Backward:
        from normfuse.ops.routes.conv1x1.gram import kernels_backward as kernels

        k, n = self.k, self.n
        first = tuning.sums_tiles(k, n, 1 + forked + (self._smooth and self.spec.residual), self._smooth)
        first, centred = tuning.with_centred_tiles(first, self.dtype == torch.float16)
        last = tuning.input_gradient_tiles(k, n, self._masked and not stores_dz)
        splits, block = first.splits(self.rows, cdiv(n, first.n), self.profile.cores), min(first.k, 32)
        return _Backward(
            self.launch(
                kernels.sums_kernel, cdiv(n, first.n) * splits, first.warps,
                splits=splits, PITCH=pitch, FORK_PITCH=fork_pitch,
                BLOCK_ROWS=first.rows, BLOCK_N=first.n, BLOCK_K=first.k, STAGES=first.stages,
                CENTRED=centred,
            ),
            self.launch(kernels.parameters_kernel, n, 4, splits=splits, BLOCK_K=first.k),
            self.launch(
                kernels.factors_kernel, cdiv(k, block) ** (1 + self.training),
                8 if self.dtype == torch.float16 else 4, BLOCK=block,
            ),
            self.launch(
                kernels.input_gradient_kernel, cdiv(self.rows, last.rows), last.warps,
                PITCH=n if stores_dz else pitch, ACTIVATION=None if stores_dz else self.activation,
                USED_PARTS=cdiv(k, block),
                BLOCK_ROWS=last.rows, BLOCK_N=last.n, BLOCK_K=last.k, STAGES=last.stages,
            ),
            kernels.scratch_size(k, n, splits),
        )  # fmt: skip

    def mask(self, saved: Saved) -> Tensor | None:
        if not self._masked:
            return None
        bits = saved.mask.view(-1, self.rows).t()[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self.device)
        return (bits & 1).bool().flatten(1)[:, : self.n].contiguous().as_strided(self.shape, self.strides)
