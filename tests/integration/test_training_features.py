"""What a training script does around a model, done to a fused one, to our modules, and to their stock equivalent."""

import copy
import functools

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, randn, run_python
from torch import nn
from torch.optim import swa_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.nn import BatchNormAct, ConvBatchNorm, ResidualUnit


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(3))
        self.bns = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(4))

    def forward(self, x):
        convs, bns = self.convs, self.bns
        y = F.silu(bns[0](convs[0](x)))
        return F.gelu(bns[3](F.relu(bns[1](convs[1](y)) + bns[2](convs[2](x)))))


class Ours(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.convs, self.bns = convs, bns = stock.convs, stock.bns
        self.first, self.last = ConvBatchNorm(convs[0], bns[0], "silu"), BatchNormAct(bns[3], "gelu")
        self.unit = ResidualUnit(convs[1], bns[1], convs[2], bns[2], "relu")

    def forward(self, x):
        return self.last(self.unit(self.first(x), x))


def checkpointed(reentrant):
    def run(model, x):
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    return run


def inference(model, x):
    with torch.inference_mode():
        return model(x), model.eval()(x)


def scaled_steps(model, x):
    """The first step overflows, and must be skipped."""
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(DEVICE, 2.0**30, 2, 2**-22)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**8
    return list(model.parameters())


def averaged(model, x):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(model)
        model.convs[0].weight.data.mul_(2)
    swa_utils.update_bn([x, 2 * x], average)
    return average.eval()(x), list(average.buffers())


def per_sample_gradients(model, x):
    model.eval()
    return torch.func.vmap(torch.func.grad(lambda one: model(one[None]).square().sum()))(x)


def exported(model, x, strict=False):
    program = torch.export.export(model.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
    assert all(node.target.namespace == "aten" for node in program.graph.nodes if node.op == "call_function")
    return program.module()(x[:2])


def through_onnx(model, x):
    program = torch.onnx.export(model.float().eval(), (x.detach().float(),), dynamo=True, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x.detach().float().cpu().contiguous().numpy()})


def compiled(model, x):
    torch.compiler.reset()
    whole = torch.compile(model, backend="aot_eager", fullgraph=True)
    return torch.autograd.grad(whole(x).square().sum(), x)


FEATURES = {
    "reentrant checkpoint": checkpointed(True),
    "checkpoint": checkpointed(False),
    "inference_mode": inference,
    "GradScaler": scaled_steps,
    "EMA and update_bn": averaged,
    "vmap of grad": per_sample_gradients,
    "export": exported,
    "strict export": functools.partial(exported, strict=True),
    "ONNX": through_onnx,
    "compile": compiled,
}


@pytest.mark.parametrize("make", [normfuse.fuse, Ours], ids=["fuse", "modules"])
@pytest.mark.parametrize("feature", FEATURES)
def test_it_gives_the_stock_models_results(launches, make, feature):
    half = feature == "GradScaler"
    stock = Stock().to(DEVICE, torch.float32 if half else torch.float64, memory_format=torch.channels_last)
    x, results = channels_last(randn(3, 8, 2, 3, dtype=stock.convs[0].weight.dtype)), []
    for model in (make(copy.deepcopy(stock)), stock):
        results.append((FEATURES[feature](model, x.clone().requires_grad_()), list(model.bns.buffers())))
    torch.testing.assert_close(*results, **({"rtol": 0, "atol": 2**-9} if half else {}))
    steps_aside = (
        "export" in feature or feature in ("vmap of grad", "ONNX") or (feature == "compile" and make is not Ours)
    )
    assert bool(launches) != steps_aside


def test_the_modules_never_read_a_number_on_the_host(launches):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in operator.tags, operator
            return operator(*args, **kwargs or {})

    model, x = Ours(Stock()).to(DEVICE), channels_last(randn(3, 8, 2, 3))
    for bn in model.bns[::3]:
        bn.momentum = None
    with Watching():
        model(x).sum().backward()
    assert launches and all(bn.num_batches_tracked == 1 for bn in model.bns)


class Small(nn.Module):
    def forward(self, x):
        y = normfuse.batch_norm_max_pool(x, x.new_zeros(8), x.new_ones(8), kernel_size=2, activation="relu")
        y = normfuse.gate_blend_normalize(normfuse.leaky_relu(y), normfuse.normalize(y), 0.3, dim=1)
        return normfuse.soft_margin_loss(y, y.sign(), reduction="none")


@pytest.mark.parametrize("feature", ["vmap of grad", "export", "strict export", "ONNX"])
def test_the_other_operators_give_plain_ones(launches, feature):
    x = channels_last(randn(3, 8, 4, 4))
    if feature == "vmap of grad":
        expected = torch.autograd.grad(Small()(x.requires_grad_()).square().sum(), x)[0]
    else:
        expected = [Small()(x).cpu().numpy()] if feature == "ONNX" else Small()(x[:2])
    launches.clear()
    torch.testing.assert_close(FEATURES[feature](Small(), x), expected)
    assert not launches


def test_an_exported_program_runs_without_normfuse(tmp_path):
    model, x = Ours(Stock()).to(DEVICE).eval(), randn(3, 8, 2, 3)
    torch.export.save(torch.export.export(normfuse.fuse(model), (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "data.pt")
    script = (
        "import sys, torch; sys.modules['normfuse'] = None; torch.backends.cudnn.allow_tf32 = False;"
        "x, y = torch.load(sys.argv[2]); torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), y)"
    )
    result = run_python("-c", script, tmp_path / "model.pt2", tmp_path / "data.pt")
    assert result.returncode == 0, result.stderr[-2000:]
