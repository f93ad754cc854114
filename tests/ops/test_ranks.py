"""Synchronised batch norm, DDP and FSDP2, with real processes over gloo. On a GPU they share it."""

import copy
import datetime
import faulthandler
import os
import warnings
from unittest import mock

import pytest
import quick
import torch
import torch.distributed as dist
import torch.distributed.nn  # Loaded after init_process_group, it keeps gloo's threads alive, which can abort exit.
import torch.nn.functional as F
from fuse_support import Model, assert_same_step, batch, pair, step, two_blocks
from support import DEVICE, assert_values, column, randn
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import normfuse
from normfuse.nn import BatchNormAct
from normfuse.ops.chain import ranks
from normfuse.runtime import launch
from normfuse.runtime.launch import Launch


def uneven_ranks(rank):
    module = BatchNormAct(nn.SyncBatchNorm(1)).to(DEVICE)
    out = module([column(0), column(2, 4, 6)][rank])
    assert_values(out, [[-1.34164], [-0.44721, 0.44721, 1.34164]][rank])
    assert_values(torch.cat([module.bn.running_mean, module.bn.running_var]), [0.3, 1.56667])


def same_as_one_process(rank, sizes, activation):
    torch.manual_seed(0)
    x, residual, grad = (randn(sum(sizes), 3, 4, dtype=torch.float64) for _ in range(3))
    state = [randn(3, dtype=torch.float64).abs().requires_grad_(index > 1) for index in range(4)]

    def run(function, x, residual, grad):
        copies = copy.deepcopy(state)
        inputs = (x.clone().requires_grad_(), residual.clone().requires_grad_(), *copies[2:])
        out = function(*inputs[:2], copies)
        gradients = torch.autograd.grad(out, inputs, grad)
        return [out, *gradients[:2]], torch.stack(gradients[2:]).detach(), copies[:2]

    def ours(x, residual, state):
        return normfuse.batch_norm(
            x, *state, True, residual=residual, activation=activation, process_group=dist.group.WORLD
        )

    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as forward,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as backward,
    ):
        rows, parameters, buffers = run(ours, *(whole.split(sizes)[rank] for whole in (x, residual, grad)))
    assert (forward.call_count, backward.call_count) == (1, 1)
    dist.all_reduce(parameters)
    expected = run(
        lambda x, residual, state: getattr(F, activation)(F.batch_norm(x, *state, True) + residual), x, residual, grad
    )
    torch.testing.assert_close(
        (rows, parameters, buffers), ([part.split(sizes)[rank] for part in expected[0]], *expected[1:])
    )


def second_derivatives_are_refused():
    x = column(1, 2, grad=True)
    out = normfuse.batch_norm(x, None, None, training=True, process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def fused_under_ddp(rank, before):
    torch.manual_seed(0)
    fused, stock = pair(Model(two_blocks))
    if not before:
        normfuse.unfuse(fused)
    fused, stock = (nn.parallel.DistributedDataParallel(model) for model in (fused, stock))
    if not before:
        normfuse.fuse(fused)
    torch.manual_seed(rank)
    with counted_launches() as launched:
        for _ in range(2):
            assert_same_step(fused, stock, batch())
    assert of_norms(launched) == 8


def counted_launches():
    return mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__)


def of_norms(launched):
    return sum(".routes." in call.args[0].kernel.fn.__module__ for call in launched.call_args_list)


def projection(m, x):
    return torch.relu(m.bn(m.conv(x)) + m.bn2(m.conv2(x)))


def synchronised_as_one_process(rank, prepare, sizes, **options):
    """`prepare` gets a model with stock SyncBatchNorms. Returns it, and the launches of the last step."""
    torch.manual_seed(0)
    model, stock = pair(Model(projection, **options))
    model = prepare(nn.SyncBatchNorm.convert_sync_batchnorm(normfuse.unfuse(model)))
    for counts in sizes:
        x, grad, results = batch(sum(counts)), batch(sum(counts)), []
        for module, part in ((stock, lambda t: t), (model, lambda t, counts=counts: t.split(counts)[rank])):
            leaf = part(x).clone().requires_grad_()
            with counted_launches() as launched:
                out = module(leaf)
                dx, *gradients = torch.autograd.grad(out, [leaf, *module.parameters()], part(grad))
            results.append([out, dx, torch.cat([gradient.flatten() for gradient in gradients]), list(module.buffers())])
        dist.all_reduce(results[1][2])
        results[0][:2] = (whole.split(counts)[rank] for whole in results[0][:2])
        torch.testing.assert_close(*results)
    return model, of_norms(launched)


def fused_sync_batch_norm(rank):
    model, launches = synchronised_as_one_process(rank, normfuse.fuse, [[0, 3], [2, 3]])
    assert launches == 12
    assert [entry.ops for entry in normfuse.explain(model, batch()).fused] == [
        ("batch_norm",),
        ("batch_norm", "add", "relu"),
    ]
    synchronised_as_one_process(rank, normfuse.fuse, [[2, 3], [2, 3]], momentum=None)
    if DEVICE == "cuda":  # A rank that runs unfused takes part in the same collectives.
        synchronised_as_one_process(rank, normfuse.fuse if rank else lambda model: model, [[2, 3]])


def compiled_modules(rank):
    def prepare(model):
        model.bn, model.bn2 = BatchNormAct(model.bn), BatchNormAct(model.bn2)
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    synchronised_as_one_process(rank, prepare, [[2, 3]])


def fused_under_fsdp(rank, before):
    torch.manual_seed(0)
    fused, stock = pair(nn.Sequential(Model(two_blocks), Model(two_blocks)))
    if not before:
        normfuse.unfuse(fused)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for model in (fused, stock):
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
    normfuse.fuse(fused)
    torch.manual_seed(rank)
    with counted_launches() as launched:
        for x in (batch(), batch()):
            results = [step(model, x) for model in (fused, stock)]
            for result in results:
                result["gradients"] = {name: grad.to_local() for name, grad in result["gradients"].items()}
            torch.testing.assert_close(*results)
    assert of_norms(launched) == 16


def worker(rank, store):
    faulthandler.enable()
    quick.interpreter()
    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"] = "0"
    launch.is_compiled = lambda tensor: False  # Compiling ahead would count as launches.
    warnings.filterwarnings("error", "normfuse")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    for backends in (("triton", "triton"), ("triton", "torch")):
        os.environ["NORMFUSE_BACKEND"] = backends[rank]
        uneven_ranks(rank)
        for sizes in ([2, 5], [0, 2]):
            for activation in ("relu", "silu"):
                same_as_one_process(rank, sizes, activation)
        second_derivatives_are_refused()
    os.environ["NORMFUSE_BACKEND"] = "triton"
    for before in (True, False):
        fused_under_ddp(rank, before)
        fused_under_fsdp(rank, before)
    fused_sync_batch_norm(rank)
    compiled_modules(rank)
    dist.destroy_process_group()


def test_uneven_and_empty_ranks_ddp_fsdp_and_sync_batch_norm(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)


def test_gathering_on_a_backend_other_than_gloo_gives_no_warning(monkeypatch):
    monkeypatch.setattr(dist, "get_backend", lambda group: "nccl")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert ranks.gather(torch.arange(3.0), dist.group.WORLD).tolist() == [[0, 1, 2]]
    finally:
        dist.destroy_process_group()
