"""What a chain is computed on, and what it gives."""

from operator import attrgetter
from typing import Any, NamedTuple


class Gradients(NamedTuple):
    """A gradient for each input, or whether one is needed."""

    x: Any = None
    conv_weight: Any = None
    conv_bias: Any = None
    input_bias: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None
    slopes: Any = None
    drop_scale: Any = None
    stream: Any = None
    branch_scale: Any = None
    held_bias: Any = None


class Operands(NamedTuple):
    """What varies between calls: tensors and numbers at run time, and nodes in a graph."""

    x: Any
    conv_weight: Any = None
    conv_bias: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None
    running_mean: Any = None
    running_var: Any = None
    counter: Any = None
    """`num_batches_tracked`, which the chain increments."""
    momentum: Any = 0.0
    eps: Any = 0.0
    slope: Any = 0.0
    group: Any = None
    """A process group. A graph gives its name."""
    deferred: Any = None
    """What a deferred chain left for this one to add."""
    destination: Any = None
    """A slice of a concatenation's memory, to which the chain may write its output."""
    moments: Any = None
    """Of as many of `x`'s first channels as it has columns, from a chain that relayed them."""
    slopes: Any = None
    """PReLU's, one for each channel."""
    drop_scale: Any = None
    """A factor for each sample. It has no gradient."""
    input_bias: Any = None
    """Added to the norm's input: a value for each channel, or in an embedding for each sample and channel."""
    stream: Any = None
    """A residual that is added before the norm."""
    branch_scale: Any = None
    """A factor of `x` before that sum or before a convolution, for each channel or for each sample and channel."""
    held_bias: Any = None
    """A bias that a product has added to `x` already. The chain only gives it its gradient."""
    sum: Any = None
    """In backward: the sum that forward returned."""

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Those that have gradients, in the order of `Gradients`."""
        return _inputs(self)

    @property
    def buffers(self) -> tuple[Any, ...]:
        return self.running_mean, self.running_var, self.counter

    @property
    def tensors(self) -> tuple[Any, ...]:
        return _tensors(self)

    @property
    def scalars(self) -> tuple[Any, ...]:
        return self.momentum, self.eps, self.slope


BUFFERS, SCALARS = ("running_mean", "running_var", "counter"), ("momentum", "eps", "slope")
_inputs, _tensors = attrgetter(*Gradients._fields), attrgetter(*Gradients._fields, *BUFFERS)


class Result(NamedTuple):
    """All but `out` are there only if the chain's spec asks for them."""

    out: Any
    fork: Any = None
    input: Any = None
    """An alias of `x`. Backward adds its gradient to that of `x`."""
    moments: Any = None
    deferred: Any = None
    """What computes `out`, which is then a tensor only to autograd."""
    sum: Any = None
    """Of the stream and the scaled `x`."""

    def outputs(self, spec: Any) -> Any:
        """As a graph's node and a public function return them."""
        if not (spec.fork or spec.passes_input or spec.returns_sum):
            return self.out
        passed = [self.input, self.moments] * spec.passes_input
        return self.out, *[self.fork] * spec.fork, *[self.sum] * spec.returns_sum, *passed
