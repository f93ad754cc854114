"""A chain as a value. `ChainSpec` says what it computes, and `operands.py` on what."""

from typing import Any, Literal, NamedTuple

from normfuse.ops.chain.norms import Norm


class Conv(NamedTuple):
    """A convolution with its arguments, or a linear layer."""

    kind: Literal["conv", "conv_transpose", "linear"]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    channels_last: bool = False
    """For a 1-D convolution: whether its result may be channels-last. PyTorch's never is."""
    output_padding: Any = 0

    def geometry(self, dims: int) -> tuple[tuple[Any, ...], ...]:
        """The stride, padding and dilation, each for every dimension."""
        return tuple(
            ((v if isinstance(v, tuple) else (v,)) * dims)[:dims] for v in (self.stride, self.padding, self.dilation)
        )


def per_dimension(value: Any, dims: int, least: int = 0) -> tuple[int, ...] | None:
    """A convolution's stride, padding or dilation, if it is an integer of at least `least` for each dimension."""
    values = value if isinstance(value, tuple) else (value,)
    is_valid = len(values) in (1, dims) and all(type(one) is int and one >= least for one in values)
    return (values * dims)[:dims] if is_valid else None


class Pool(NamedTuple):
    """The arguments of `F.max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: Any = False


GLOBAL_POOL = Pool("global")
"""One window over all of a sample's positions, in any rank."""


_NO_FEATURES = {"norm", "kind", "groups", "role", "replaces_eager", "has_fixed_sizes"}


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
    embedding: bool = False
    """Whether the input bias is a value of the model's own, which may differ between samples, and no convolution's."""
    fork: bool = False
    """Whether the output is returned twice. Neither may be written to, and each gets only its own users' gradient."""
    replaces_eager: bool = False
    """Whether it stands for a model's own operators, and so must raise and save what those would."""
    role: Literal["deferred", "adds_deferred"] | None = None
    """A deferred chain takes its statistics and stops. The chain that adds it normalizes it in registers."""
    keeps_order: bool = False
    """Whether the output may order its dimensions as the norm's input does, where PyTorch's would not."""
    passes_input: bool = False
    """Whether an alias of `x` and its `moments` follow the output. Backward adds the alias's gradient to `x`'s."""
    pre_activation: tuple[str, float] | None = None
    """An activation and its slope, between the input bias and the norm."""
    modulated: bool = False
    """Whether the weight and the bias are (N, C). Along rows, one of them may not be."""
    drop_path: bool = False
    """Whether the norm's result is multiplied by `drop_scale`, as in drop-path."""
    dtype: str | None = None
    """The name of the dtype to which the output is cast."""
    fork_dtype: str | None = None
    """The same for a fork's second result, which is then a copy."""
    stream: Literal["left", "right"] | None = None
    """The side on which the stream is added to `x`, which decides the sum's strides."""
    returns_sum: bool = False
    branch_scale: bool = False
    branch_drop: bool = False
    """Whether `x` is multiplied by `drop_scale` before that sum."""
    held_bias: bool = False
    gated: bool = False
    """Whether `x` is first multiplied by `branch_scale`, which is (N, C), as in squeeze-and-excitation."""
    has_fixed_sizes: bool = False
    """Whether all its calls have the same sizes, so that a route may spend more on each size."""

    @property
    def features(self) -> frozenset[str]:
        """A name for each field that is set. So no route takes a new field until it lists it."""
        norm, fields = self.norm, self._asdict() | self.norm._asdict()
        found = {name for name, value in fields.items() if value} - _NO_FEATURES
        found |= {norm.kind, "training" if norm.training else "eval", self.role or norm.kind}
        special = {"by_sample": norm.by_sample, "prelu": self.activation == "prelu", "global": self.pool == GLOBAL_POOL}
        special["trailing"] = norm.row.is_trailing
        return frozenset(found | {name for name, holds in special.items() if holds})

    @property
    def stage_names(self) -> tuple[str, ...]:
        """In the order in which they run."""
        before = [
            self.gated and "gate",
            self.conv and self.conv.kind,
            (self.input_bias or self.held_bias) and "bias",
            self.branch_scale and "scale",
            self.branch_drop and "drop_path",
            self.stream and "add",
            self.pre_activation and self.pre_activation[0],
        ]
        after = [
            self.modulated and "scale_shift",
            self.drop_path and "drop_path",
            self.residual and "add",
            self.activation,
        ]
        names: list[Any] = [
            *before,
            self.norm.normalizes and f"{self.norm.kind}_norm",
            *after,
            self.pool and "max_pool",
        ]
        return tuple(filter(None, names))

    @property
    def cancels_bias(self) -> bool:
        """Whether the norm takes an input bias away again, so that it need not be added."""
        alone = not (self.norm.by_sample or self.norm.row.is_trailing or self.norm.synchronized)
        return self.norm.training and alone and not (self.pre_activation or self.embedding)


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
