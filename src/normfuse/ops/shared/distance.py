"""How far two tensors are apart: over the whole, and in the worst slice along each dimension."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from normfuse.ops.shared.memory import cdiv

_CHUNK = 1 << 23


def distance(these: Tensor, those: Tensor) -> tuple[list[float], list[float], bool]:
    """The norms of the difference and of `those` where both are finite, and whether they differ anywhere else."""
    wide, rank = torch.promote_types(those.dtype, torch.float32), these.dim()
    squares = [torch.zeros(2, size, dtype=torch.float64, device=these.device) for size in these.shape or (1,)]
    misplaced, split, start = torch.zeros((), dtype=torch.bool, device=these.device), _longest(these), 0
    for one, other in chunks(these, those):
        one, other = one.to(wide), other.to(one.device, wide)
        finite = (other - one).isfinite()
        misplaced |= ~(finite | (one == other) | (one.isnan() & other.isnan())).all()
        for row, values in enumerate((other - one, other)):
            values = values.where(finite, 0)
            for dim, sums in enumerate(squares):
                others = [axis for axis in range(rank) if axis != dim]
                norms = torch.linalg.vector_norm(values, dim=others) if others else values.reshape(-1)
                sums[row].narrow(0, start if dim == split else 0, len(norms)).add_(norms.double().square())
        start += one.shape[split] if rank else 0
    errors, sizes = torch.stack([squares[0].sum(1), *(sums.amax(1) for sums in squares[:rank])], 1).sqrt().tolist()
    return errors, sizes, bool(misplaced)


def _longest(tensor: Tensor) -> int:
    return max(range(tensor.dim()), key=tensor.size, default=0)


def pixels(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Like `chunks`, of dense channels-last tensors. Each part is a view with whole rows of channels."""
    channels = tensors[0].shape[1]
    rows = (tensor.movedim(1, -1).view(-1, channels) for tensor in tensors)
    return zip(*(one.split(max(_CHUNK // 4 // channels, 1)) for one in rows), strict=True)


def chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Parts so small that their temporaries do not count."""
    count, dim = cdiv(tensors[0].numel(), _CHUNK), _longest(tensors[0])
    return iter([tensors]) if count < 2 else zip(*(tensor.chunk(count, dim) for tensor in tensors), strict=True)
