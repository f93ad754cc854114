"""Programs and pickles from aeece6d and 86efa1a keep working. Add to these tables, and never change what is in them."""

import argparse
import dataclasses
import inspect
import operator
import pkgutil
import re
from inspect import Parameter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fuse_support import assert_same_step
from support import DEVICE, assert_values, randn

import normfuse
from normfuse.cli import main

ROOT = Path(__file__).parents[2]
SIGNATURES = {
    "Branch": (
        "input, conv_weight, conv_bias, running_mean, running_var, weight=None, bias=None, training=False, "
        "momentum=0.1, eps=1e-05, stride=1, padding=0, dilation=1, groups=1"
    ),
    "Report": "entries, replay=()",
    "batch_norm": (
        "input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-05, *, "
        "residual=None, activation=None, negative_slope=0.01, process_group=None"
    ),
    "batch_norm_finalize": (
        "sum, sum_of_squares, count, running_mean, running_var, weight=None, bias=None, training=False, "
        "momentum=0.1, eps=1e-05, *, unbiased=True, dtype=None"
    ),
    "batch_norm_max_pool": (
        "input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-05, *, "
        "kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, activation=None, negative_slope=0.01"
    ),
    "conv_batch_norm": (
        "input, conv_weight, conv_bias, running_mean, running_var, weight=None, bias=None, training=False, "
        "momentum=0.1, eps=1e-05, *, stride=1, padding=0, dilation=1, groups=1, residual=None, activation=None, "
        "negative_slope=0.01, process_group=None"
    ),
    "explain": "model, /, *args, **kwargs",
    "fuse": "model",
    "gate_blend_normalize": "a, b, gate, dim=-1, eps=1e-12, *, eps_mode='add'",
    "leaky_relu": "input, negative_slope=0.01, inplace=False",
    "linear_batch_norm": (
        "input, linear_weight, linear_bias, running_mean, running_var, weight=None, bias=None, training=False, "
        "momentum=0.1, eps=1e-05, *, residual=None, activation=None, negative_slope=0.01, process_group=None"
    ),
    "normalize": "input, p=2.0, dim=1, eps=1e-12",
    "residual_unit": "main, shortcut, *, activation=None, negative_slope=0.01",
    "soft_margin_loss": "input, target, *, reduction='mean'",
    "unfuse": "model",
    "nn.BatchNormAct": "bn, activation=None, *, negative_slope=0.01",
    "nn.BatchNormAct.forward": "input, residual=None",
    "nn.ConvBatchNorm": "conv, bn, activation=None, *, negative_slope=0.01",
    "nn.ConvBatchNorm.forward": "input, residual=None",
    "nn.GateBlendNormalize": "dim=-1, eps=1e-12, *, eps_mode='add'",
    "nn.GateBlendNormalize.forward": "a, b, gate",
    "nn.LeakyReLU": "negative_slope=0.01, inplace=False",
    "nn.LeakyReLU.forward": "input",
    "nn.LinearBatchNorm": "linear, bn, activation=None, *, negative_slope=0.01",
    "nn.LinearBatchNorm.forward": "input, residual=None",
    "nn.Normalize": "p=2.0, dim=1, eps=1e-12",
    "nn.Normalize.forward": "input",
    "nn.ResidualUnit": "conv, bn, shortcut_conv, shortcut_bn, activation=None, *, negative_slope=0.01",
    "nn.ResidualUnit.forward": "input, shortcut_input=None",
    "nn.SoftMarginLoss": "reduction='mean'",
    "nn.SoftMarginLoss.forward": "input, target",
}
SIGNATURES_OF_86EFA1A = {
    "Report": "entries, replay=(), note=''",
    "fuse": "model, *, inductor=None",
    "group_norm": (
        "input, num_groups, weight=None, bias=None, eps=1e-05, *, residual=None, activation=None, negative_slope=0.01"
    ),
    "instance_norm": (
        "input, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, momentum=0.1, "
        "eps=1e-05, *, residual=None, activation=None, negative_slope=0.01"
    ),
    "status": "model",
    "nn.GroupNormAct": "norm, activation=None, *, negative_slope=0.01",
    "nn.GroupNormAct.forward": "input, residual=None",
    "nn.InstanceNormAct": "norm, activation=None, *, negative_slope=0.01",
    "nn.InstanceNormAct.forward": "input, residual=None",
}
ACTIVATIONS = "relu relu6 leaky_relu silu gelu gelu_tanh hardswish mish elu tanh sigmoid"
COMMANDS = [
    "bench ops",
    "bench ops blend float32 --list --jobs 2 --no-compile --json out.json",
    "bench model timm:resnet18",
    "bench model timm:resnet18 --contiguous --eval --backend --no-compile --json out.json --batch 2 --size 32",
    *(f"bench model model.py --dtype {dtype}" for dtype in ("bfloat16", "float16", "float32")),
    *(f"bench model a.py --mode {mode}" for mode in ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")),
    "bench chart one.json two.json --output chart.svg",
    "explain model.py",
    "explain torchvision:resnet50 --dtype bfloat16 --contiguous",
    "explain torchvision:resnet18 --eval --batch 2 --size 32",
    "check",
    "check --device cpu",
]
VARIABLES = {
    "NORMFUSE_BACKEND": ["auto", "triton", "torch", ""],
    "NORMFUSE_PROFILE": ["nvidia", "amd", "intel", "mlu", ""],
    "NORMFUSE_REPLAY": ["0", "1", ""],
}


def parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def breaks(old, new):
    """The parameters for which a call that suits the signature `old` fails or changes its meaning under `new`."""
    found, now = [], list(new.parameters.values())
    for position, before in enumerate(old.parameters.values()):
        if before.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            after = next((parameter for parameter in now if parameter.kind == before.kind), None)
        elif before.kind == Parameter.POSITIONAL_ONLY:
            after = now[position] if position < len(now) else None
        else:
            after = new.parameters.get(before.name)
        if (
            after is None
            or after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD)
            or (before.kind <= Parameter.VAR_POSITIONAL and now.index(after) != position)
            or (before.default is not Parameter.empty and after.default != before.default)
        ):
            found.append(before.name)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = (p.name for p in now if p.default is Parameter.empty and p.kind not in variadic)
    return found + [name for name in required if name not in old.parameters]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a, b=1, d=0, *, c=2, e=0", []),
        ("a=0, b=1, c=2", []),
        ("a, d=0, b=1, *, c=2", ["b"]),
        ("a, *, b=1, c=2", ["b"]),
        ("a, /, b=1, *, c=2", ["a"]),
        ("a, b, *, c=3", ["b", "c"]),
        ("a, b=1, *, d", ["c", "d"]),
    ],
)
def test_only_a_change_that_breaks_a_call_counts(new, broken):
    assert breaks(parsed("a, b=1, *, c=2"), parsed(new)) == broken


@pytest.mark.parametrize(("name", "parameters"), [*SIGNATURES.items(), *SIGNATURES_OF_86EFA1A.items()])
def test_old_calls_mean_the_same(name, parameters):
    old = f"self, {parameters}" if name.endswith(".forward") else parameters
    assert breaks(parsed(old), inspect.signature(operator.attrgetter(name)(normfuse))) == []


def test_the_old_names_are_exported():
    exported = {*normfuse.__all__, *(f"nn.{name}" for name in normfuse.nn.__all__)}
    assert {"nn", *(name.removesuffix(".forward") for name in SIGNATURES | SIGNATURES_OF_86EFA1A)} <= exported


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_the_old_activations_are_known(name):
    x, eager = randn(3, 4), getattr(F, name, lambda y: F.gelu(y, approximate="tanh"))
    torch.testing.assert_close(normfuse.group_norm(x, 2, activation=name), eager(F.group_norm(x, 2)))


@pytest.mark.parametrize("command", COMMANDS)
def test_old_commands_parse(monkeypatch, command):
    class Parsed(Exception):
        pass

    def parse_and_stop(*arguments, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(*arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed):
        main(command.split())


def test_the_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"normfuse {normfuse.__version__}\n"


@pytest.mark.parametrize("variable", VARIABLES)
def test_old_settings_are_read(monkeypatch, capsys, variable):
    for value in (*VARIABLES[variable], "unknown"):
        monkeypatch.setenv(variable, value)
        assert main(["bench", "ops", "--list"]) == (value == "unknown")
    assert f"{variable} is 'unknown'" in capsys.readouterr().err


def entry_point(table):
    text = (ROOT / "pyproject.toml").read_text()
    return pkgutil.resolve_name(re.search(rf'\[project\.{table}\]\nnormfuse = "(.+)"', text)[1])


def test_the_entry_points_take_the_old_arguments():
    assert entry_point("scripts") is main
    inspect.signature(entry_point("entry-points.torch_dynamo_backends")).bind(None, [], mode=None, options=None)


def load(name, commit="aeece6d"):
    """What tools/write_pickles.py wrote."""
    return torch.load(ROOT / f"tests/data/{commit}/{name}.pt", map_location=DEVICE, weights_only=False)


each_commit = pytest.mark.parametrize("commit", ["aeece6d", "86efa1a"])


@pytest.mark.parametrize("inductor", [True, False])
def test_an_old_choice_of_inductor_holds(monkeypatch, inductor):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)
    model = load(f"fused_inductor_{inductor}", "86efa1a")
    model(randn(3, 4, 2, 3))
    assert ("compiled by Inductor" in normfuse.status(model)) == inductor


def test_the_pickles_hold_no_path():
    paths = list(ROOT.glob("tests/data/*/*.pt"))
    assert len(paths) == 12 + 16
    assert not any(re.search(rb"\.py|/(tmp|home|opt|usr|work)/", path.read_bytes()) for path in paths)


@each_commit
def test_an_old_fused_model_is_still_fused(launches, commit):
    fused, stock = load("fused", commit).double(), normfuse.unfuse(load("fused", commit).double())
    assert fused[1].num_batches_tracked == 1
    assert_same_step(fused, stock, randn(3, 4, 2, 3, dtype=torch.float64))
    assert len(launches) >= 4


MODULES = {
    "BatchNormAct": (2, lambda m, x, z: F.leaky_relu(m.bn(x) + z, 0.2)),
    "ConvBatchNorm": (2, lambda m, x, z: F.silu(m.bn(m.conv(x)) + z)),
    "GateBlendNormalize": (3, lambda m, a, b, gate: F.normalize(gate * a + (1 - gate) * b, dim=1, eps=0.5)),
    "LeakyReLU": (1, lambda m, x: F.leaky_relu(x, 0.3)),
    "LinearBatchNorm": (2, lambda m, x, z: F.relu(m.bn(m.linear(x)) + z)),
    "Normalize": (1, lambda m, x: F.normalize(x, dim=-1, eps=1.5)),
    "ResidualUnit": (2, lambda m, x, z: F.relu(m.bn(m.conv(x)) + m.shortcut_bn(m.shortcut_conv(z)))),
    "SoftMarginLoss": (2, lambda m, x, target: F.soft_margin_loss(x, target, reduction="sum")),
}
LATER_MODULES = {
    "GroupNormAct": (2, lambda m, x, z: F.silu(m.norm(x) + z)),
    "InstanceNormAct": (2, lambda m, x, z: F.leaky_relu(m.norm(x) + z, 0.2)),
}


@pytest.mark.parametrize(
    ("name", "commit"), [*((n, "aeece6d") for n in MODULES), *((n, "86efa1a") for n in MODULES | LATER_MODULES)]
)
def test_an_old_module_computes_the_same(launches, name, commit):
    count, reference = (MODULES | LATER_MODULES)[name]
    shape = (6, 4) if name == "LinearBatchNorm" else (3, 4, 2, 3)
    x, *others = (randn(*shape, dtype=torch.float64) for _ in range(count))
    found = []
    for call in (lambda m, *inputs: m(*inputs), reference):
        module = load(name, commit).double()
        out = call(module, x.requires_grad_(), *others)
        found.append((out, torch.autograd.grad(out.square().sum(), [x, *module.parameters()]), module.state_dict()))
    assert launches and type(module) is getattr(normfuse.nn, name) and repr(module).startswith(name)
    torch.testing.assert_close(*found)


@each_commit
def test_old_and_new_reports_have_the_old_fields(commit):
    old = load("Report", commit)
    assert type(old) is normfuse.Report and old.replay == ()
    assert old.entries[0].route == {"aeece6d": "planes, 1 launch", "86efa1a": "whole batch, 1 launch"}[commit]
    assert old.entries[0].reason is None
    for report in (old, normfuse.explain(load("fused"), randn(3, 4, 2, 3))):
        assert report.fused[0].ops[-2:] == ("batch_norm", "relu")
        assert [entry.name for entry in report.entries] == ["1", "4"] and report.skipped == []
        assert [field.name for field in dataclasses.fields(report.entries[0])][:4] == ["name", "ops", "route", "reason"]
        assert "2 of 2 chains fused" in str(report)


@each_commit
def test_an_old_branch_computes_the_same(launches, commit):
    branch = load("Branch", commit)
    assert type(branch) is normfuse.Branch
    y = F.conv2d(branch.input, branch.conv_weight, padding=1)
    expected = 2 * F.batch_norm(y, None, None, training=True, eps=0.25)
    torch.testing.assert_close(normfuse.residual_unit(branch, load("Branch")), expected)
    torch.testing.assert_close(branch.running_mean, 0.1 * y.mean((0, 2, 3)))
    assert launches


@each_commit
def test_old_and_new_results_of_finalize_are_alike(commit):
    sums, squares = torch.tensor([[4.0, 8.0], [16.0, 76.0]], device=DEVICE)
    old, new = (
        load("finalize", commit),
        normfuse.batch_norm_finalize(sums, squares, 4, None, None, training=True, eps=1.0),
    )
    assert type(old) is type(new) and new._fields == ("mean", "invstd", "scale", "shift")
    for result in (old, new):
        assert_values(torch.stack(result), [[1, 2], [0.5, 0.25], [0.5, 0.25], [-0.5, -0.5]])
