"""Process groups and collectives that a compiler can trace."""

from typing import Any

import torch


def named_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def traceable_gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    collectives = torch.ops._c10d_functional
    # gloo's version of this collective takes any pointer for the host's.
    sent = tensor.cpu() if torch.distributed.get_backend(group) == "gloo" else tensor
    gathered = collectives.all_gather_into_tensor(sent, group.size(), group.group_name)
    return collectives.wait_tensor(gathered).to(tensor.device)


def traceable_sum(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group.group_name))
