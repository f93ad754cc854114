"""Two DDP ranks over gloo get eager's gradients with replay on. On a GPU they share it."""

import contextlib
import copy
import datetime
import faulthandler
import os
import warnings

import pytest
import quick
import replay_support
import torch
import torch.distributed as dist
import torch.distributed.nn  # Loaded after init_process_group, it keeps gloo's threads alive, which can abort exit.
from fuse_support import batch
from replay_support import Net, reasons
from support import DEVICE
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import normfuse
from normfuse.graph.replay import call


class Deep(Net):
    def __init__(self, unused):
        super().__init__(lambda m, x, y: m.last(m.middle(y).tanh()))
        self.middle, self.last = nn.Linear(5, 30), nn.Linear(30, 4)
        if not unused:
            del self.unused


class SyncOnTheCpu(nn.SyncBatchNorm):
    """The stock module takes only GPU tensors, so on the CPU the reference is normfuse's own, with no kernel."""

    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        self.num_batches_tracked += 1
        return normfuse.batch_norm(x, *state, True, process_group=dist.group.WORLD)


def trains_as_eager(rank, replays, *, accumulate=1, sync=False, records=True, **options):
    torch.manual_seed(0)
    model = Deep(options.get("find_unused_parameters"))
    model = (nn.SyncBatchNorm.convert_sync_batchnorm(model) if sync else model).to(DEVICE, torch.float64)
    fused, stock, found = normfuse.fuse(copy.deepcopy(model)), model, []
    if sync and DEVICE == "cpu":
        stock.bn.__class__ = stock.bn2.__class__ = SyncOnTheCpu
    replays.clear()
    for module in (fused, stock):
        os.environ.update(NORMFUSE_REPLAY=str(int(records)), NORMFUSE_BACKEND="triton" if module is fused else "torch")
        with pytest.MonkeyPatch.context() as patch:  # DDP's check would refuse SyncBatchNorm on the CPU.
            patch.setattr(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
            wrapped = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.001, **options)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.05)
        torch.manual_seed(rank)
        for _ in range(3):
            optimizer.zero_grad()
            for turn in range(accumulate):
                with wrapped.no_sync() if turn < accumulate - 1 else contextlib.nullcontext():
                    wrapped(batch(3 + rank)).sin().sum().backward()
            optimizer.step()
        found.append((module.state_dict(), [parameter.grad for parameter in module.parameters()]))
    torch.testing.assert_close(*found)
    assert len(replays) == (3 * accumulate - 1) * records, reasons(fused)


def first_bucket_leaves_before_backward_ends(patch):
    os.environ.update(NORMFUSE_REPLAY="1", NORMFUSE_BACKEND="triton")
    torch.manual_seed(0)
    wrapped = nn.parallel.DistributedDataParallel(Deep(False).to(DEVICE, torch.float64), bucket_cap_mb=0.001)
    events, backward = [], call._Call.segment_backward
    patch.setattr(call._Call, "segment_backward", lambda *given: events.append("segment") or backward(*given))
    wrapped.register_comm_hook(None, lambda group, bucket: events.append("bucket") or allreduce_hook(group, bucket))
    normfuse.fuse(wrapped)
    for _ in range(4):
        events.clear()
        wrapped(batch()).sum().backward()
    print("the last backward pass:", *events)
    assert reasons(wrapped.module) == "replayed" and "segment" in events[events.index("bucket") :]


def worker(rank, store):
    faulthandler.enable()
    quick.interpreter()
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "normfuse")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    patch = pytest.MonkeyPatch()
    replays = replay_support.turn_on(patch)
    trains_as_eager(rank, replays, accumulate=2)
    trains_as_eager(rank, replays, find_unused_parameters=True)
    trains_as_eager(rank, replays, gradient_as_bucket_view=True, accumulate=2)
    trains_as_eager(rank, replays, sync=True)
    for sync in (False, True):
        trains_as_eager(rank, replays, sync=sync, records=rank == 0)
    first_bucket_leaves_before_backward_ends(patch)
    dist.destroy_process_group()


def test_ddp_gets_eagers_gradients_in_segments(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
