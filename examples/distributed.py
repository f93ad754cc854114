"""Trains a fused network with synchronised batch norm on several processes:

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

With a GPU for each process it uses NCCL, and otherwise gloo. A stock SyncBatchNorm refuses CPU tensors, so with no GPU
the kernels run in Triton's interpreter.
"""

import os
import warnings

import torch
import torch.distributed as dist
import torch.distributed.nn  # Loaded after init_process_group, it keeps gloo's threads alive, which can abort exit.
import torch.nn.functional as F
from torch import nn

import normfuse


def main():
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    else:
        os.environ.update(TRITON_INTERPRET="1", NORMFUSE_BACKEND="triton")
        warnings.filterwarnings("ignore", ".* encountered in ")  # The interpreter also computes lanes that are masked.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)).to(device)
    model = normfuse.fuse(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    wrapped = nn.parallel.DistributedDataParallel(model) if gpus else on_the_cpu(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(24 + 8 * dist.get_rank(), 16, device=device)  # Ranks need not have equally many rows.
    labels, losses = (x[:, 0] > 0).long(), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = F.cross_entropy(wrapped(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    mean = model[1].running_mean.sum().item()
    print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}, running mean {mean:.6f}\n", end="")
    dist.destroy_process_group()


def on_the_cpu(model):
    """DistributedDataParallel refuses SyncBatchNorm on the CPU too, so average the gradients here."""

    def average(parameter):
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return model


if __name__ == "__main__":
    main()
