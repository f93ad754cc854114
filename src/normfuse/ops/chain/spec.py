"""A chain as a value. `ChainSpec` says what it computes, and `Operands` on what."""

from typing import Any, Literal, NamedTuple


class Norm(NamedTuple):
    kind: Literal["batch"]
    training: bool
    cumulative: bool = False
    """Whether the running statistics are plain averages, as with `momentum=None`."""
    synchronized: bool = False
    """Whether the statistics span the ranks of `Operands.group`."""


class Conv(NamedTuple):
    """A convolution with its arguments, or a linear layer."""

    kind: Literal["conv", "linear"]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    channels_last: bool = False
    """For a 1-D convolution: whether its result may be channels-last. PyTorch's never is."""


class Pool(NamedTuple):
    """The arguments of `F.max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: Any = False


class ChainSpec(NamedTuple):
    """It holds only literals, so it is hashable and can pass through a compiler."""

    norm: Norm
    conv: Conv | None = None
    residual: bool = False
    activation: str | None = None
    pool: Pool | None = None
    shortcut: "ChainSpec | None" = None
    """In a residual unit, the chain that computes the residual."""
    input_bias: bool = False
    """Whether `conv_bias` has yet to be added to `x`, though the convolution itself has run."""
    fork: bool = False
    """Whether the output is returned twice. Neither may be written to, and each gets only its own users' gradient."""
    torch_errors: bool = False
    """Whether bad arguments are left to PyTorch, so that the caller gets PyTorch's own exception."""
    role: Literal["deferred", "adds deferred"] | None = None
    """A deferred chain takes its statistics and stops. The chain that adds it normalizes it in registers."""
    keeps_order: bool = False
    """Whether the output may order its dimensions as the norm's input does, where PyTorch's would not."""
    relays: bool = False
    """Whether an alias of `x` and its `moments` follow the output. Backward adds the alias's gradient to `x`'s."""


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

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Those that have gradients, in the order of `Gradients`."""
        return self[:6]

    @property
    def buffers(self) -> tuple[Any, ...]:
        return self[6:9]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:9]

    @property
    def scalars(self) -> tuple[Any, ...]:
        return self[9:12]


class Gradients(NamedTuple):
    """A gradient for each input, or whether one is needed."""

    x: Any = None
    conv_weight: Any = None
    conv_bias: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None


def literal(value: Any) -> Any:
    """`value` with plain tuples for its lists and named tuples."""
    return tuple([literal(item) for item in value]) if isinstance(value, tuple | list) else value


def from_literal(values: tuple[Any, ...]) -> ChainSpec:
    spec = ChainSpec(*values)
    return spec._replace(
        norm=Norm(*spec.norm),
        conv=spec.conv and Conv(*spec.conv),
        pool=spec.pool and Pool(*spec.pool),
        shortcut=spec.shortcut and from_literal(spec.shortcut),
    )
