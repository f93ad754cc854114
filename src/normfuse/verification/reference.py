"""Runs a call in eager, and makes the yardstick that a fused run is held to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from normfuse.graph.capture import install
from normfuse.runtime.compat.cuda import uses_tf32, without_tf32
from normfuse.runtime.profiles import has_float64
from normfuse.runtime.python import first_line
from normfuse.runtime.switches import disabled
from normfuse.verification.comparison import Results, Yardstick, relative
from normfuse.verification.steps import Call, Change, Steps, tensors_in

EAGER_RUNS = 3
_TF32_UNIT = 2**-10


class Reference:
    """It is the call in higher precision. Where that is another computation or cannot run, it is eager itself."""

    def __init__(self, call: Call) -> None:
        self._call, narrowest = call, self._narrowest_dtype(call)
        self.unit = torch.finfo(narrowest).eps
        if narrowest == torch.float32 and call.device.type == "cuda" and uses_tf32():
            self.unit = _TF32_UNIT
        self.dtype: torch.dtype | None = torch.float32 if narrowest.itemsize == 2 else torch.float64
        self.why_eager: str | None = None
        if narrowest == torch.float64 or (self.dtype == torch.float64 and not has_float64(call.device)):
            self._use_eager("there is no higher precision")
        self._may_overflow = narrowest == torch.float16

    @contextlib.contextmanager
    def steps(self, dtype: torch.dtype | None = None) -> Iterator[Steps]:
        with self._call.steps(install.uncover, dtype) as steps, disabled():
            yield steps

    def _narrowest_dtype(self, call: Call) -> torch.dtype:
        """Of any module's result, since the model may have an autocast of its own."""
        seen = {tensor.dtype for tensor in call.model.parameters()}

        def watch(model: nn.Module) -> None:
            install.uncover(model)
            for module in model.modules():
                if not install.is_compiled(module):
                    module.register_forward_hook(
                        lambda _, __, out: seen.update(t.dtype for t in tensors_in(out, "").values())
                    )

        with call.steps(watch) as steps, disabled():
            seen.update(tensor.dtype for key, tensor in steps.run([]).items() if key.part == "outputs")
        floats = [dtype for dtype in seen if dtype.is_floating_point and dtype.itemsize > 1]
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def nudge(self, seed: int) -> Change:
        return Change(seed, self.unit / 2 if self.unit > 1e-4 else 2 * self.unit)

    def yardstick(self, changes: Sequence[Change]) -> Yardstick:
        with self.steps() as steps:
            runs = [steps.run(changes)]
            if self._may_overflow and not all(
                t.isfinite().all() for key, t in runs[0].items() if key.part == "gradients"
            ):
                self._may_overflow, self._call.gradient_scale = False, 2**-6
                runs = [steps.run(changes)]
            draws = steps.generators.have_drawn()
            runs += [steps.run([*changes, self.nudge(100 + seed)]) for seed in range(1, EAGER_RUNS)]
        precise = self._precise(changes)
        if precise is not None and draws and not self._agrees(precise, *runs[:2]):
            precise = self._use_eager("the model draws other random numbers in higher precision")
        yardstick = Yardstick(runs[0] if precise is None else precise, self.unit)
        while runs:
            yardstick.add_eager(runs.pop())
        return yardstick

    def _agrees(self, precise: Results, eager: Results, nudged: Results) -> bool:
        outputs = {key: tensor for key, tensor in eager.items() if key.part == "outputs"}
        yardstick = Yardstick(outputs, self.unit)
        yardstick.add_eager(nudged)
        error, noise = relative(
            yardstick.compare({k: precise[k].to(t.dtype) for k, t in outputs.items() if k in precise})
        )
        return error <= 2 * noise + 2 * self.unit

    def _precise(self, changes: Sequence[Change]) -> Results | None:
        saving: Any
        for saving in (contextlib.nullcontext, torch.autograd.graph.save_on_cpu) if self.dtype else ():
            try:
                with self.steps(self.dtype) as steps, torch.autocast(self._call.device.type, enabled=False):  # noqa: SIM117
                    with without_tf32(), saving():
                        return steps.run(changes)
            except torch.OutOfMemoryError:
                self.why_eager = "a run in higher precision does not fit the memory"
            except Exception as error:  # It is the model's own code, in a dtype that it need not take.
                return self._use_eager(
                    f"in higher precision the model raises {type(error).__name__}: {first_line(error)}"
                )
        return self._use_eager(self.why_eager)

    def _use_eager(self, reason: str | None) -> Any:
        self.dtype, self.why_eager = None, reason
