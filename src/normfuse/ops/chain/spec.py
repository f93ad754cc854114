"""A chain as a value. `ChainSpec` says what it computes, and `Operands` on what."""

from typing import Any, Literal, NamedTuple


class Norm(NamedTuple):
    kind: Literal["batch", "frozen_batch", "group", "instance"]
    training: bool
    """Whether the statistics are the input's own."""
    cumulative: bool = False
    """Whether the running statistics are plain averages, as with `momentum=None`."""
    synchronized: bool = False
    """Whether the statistics span the ranks of `Operands.group`."""
    groups: Any = 0
    float32_out: bool = False
    """Whether its result is float32 for half-precision input, as group norm's is under autocast."""

    @property
    def by_sample(self) -> bool:
        """Whether each sample has statistics of its own."""
        return self.training and self.kind in ("group", "instance")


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


GLOBAL_POOL = Pool("global")
"""One window over all of a sample's positions, in any rank."""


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
    """Whether `conv_bias` has yet to be added to `x`. Before a norm that is `by_sample`, it may be (N, C)."""
    fork: bool = False
    """Whether the output is returned twice. Neither may be written to, and each gets only its own users' gradient."""
    replaces_eager: bool = False
    """Whether bad arguments are left to PyTorch, so that the caller gets PyTorch's own exception."""
    role: Literal["deferred", "adds deferred"] | None = None
    """A deferred chain takes its statistics and stops. The chain that adds it normalizes it in registers."""
    keeps_order: bool = False
    """Whether the output may order its dimensions as the norm's input does, where PyTorch's would not."""
    passes_input: bool = False
    """Whether an alias of `x` and its `moments` follow the output. Backward adds the alias's gradient to `x`'s."""
    pre_activation: tuple[str, float] | None = None
    """An activation and its slope, between the input bias and the norm."""
    modulated: bool = False
    """Whether the weight and the bias are (N, C)."""
    drop_path: bool = False
    """Whether the norm's result is multiplied by `drop_scale`, as in drop-path."""
    dtype: str | None = None
    """The name of the dtype to which the output is cast."""
    fork_dtype: str | None = None
    """The same for a fork's second result, which is then a copy."""

    @property
    def extras(self) -> frozenset[str]:
        """What only some routes have."""
        used = {
            "before": self.pre_activation,
            "drops": self.drop_path,
            "dtype": self.dtype or self.norm.float32_out,
            "fork_dtype": self.fork_dtype,
            "prelu": self.activation == "prelu",
        }
        return frozenset(name for name, value in used.items() if value)

    @property
    def stage_names(self) -> tuple[str, ...]:
        """In the order in which they run."""
        before = [
            self.conv and self.conv.kind,
            self.input_bias and "bias",
            self.pre_activation and self.pre_activation[0],
        ]
        after = [
            self.modulated and "scale_shift",
            self.drop_path and "drop_path",
            self.residual and "add",
            self.activation,
        ]
        names: list[Any] = [*before, f"{self.norm.kind}_norm", *after, self.pool and "max_pool"]
        return tuple(filter(None, names))

    @property
    def cancels_bias(self) -> bool:
        """Whether the norm takes an input bias away again, so that it need not be added."""
        return self.norm.kind == "batch" and self.norm.training and self.pre_activation is None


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

    @classmethod
    def of(cls, inputs: Any, buffers: Any, scalars: Any, group: Any = None) -> "Operands":
        return cls._make((*inputs[:6], *buffers, *scalars, group, None, None, None, *inputs[6:]))

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Those that have gradients, in the order of `Gradients`."""
        return self[:6] + self[16:]

    @property
    def buffers(self) -> tuple[Any, ...]:
        return self[6:9]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:9] + self[16:]

    @property
    def scalars(self) -> tuple[Any, ...]:
        return self[9:12]

    @property
    def any_slope(self) -> Any:
        return self.slope if self.slopes is None else self.slopes


class Gradients(NamedTuple):
    """A gradient for each input, or whether one is needed."""

    x: Any = None
    conv_weight: Any = None
    conv_bias: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None
    slopes: Any = None
    drop_scale: Any = None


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
