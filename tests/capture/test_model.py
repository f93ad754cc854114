"""A fused model stays the user's own."""

import copy
import gc
import io
import pickle
import pickletools
import weakref

import pytest
import torch
import torchvision
from fuse_support import Model, assert_same_step, batch, pair, two_blocks
from replay_support import Net, recordings
from support import DEVICE, run_python
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import normfuse

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


@pytest.fixture
def models():
    return pair(Model(two_blocks))


def test_the_class_parameters_and_keys_stay():
    model = Model(two_blocks)
    parameters, keys, text = list(model.parameters()), list(model.state_dict()), repr(model)
    assert normfuse.fuse(normfuse.fuse(model)) is model and type(model) is Model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (keys, text) == (list(model.state_dict()), repr(model))


def test_unfuse_leaves_no_trace(models, launches):
    fused, stock = models
    fused(batch())
    launches.clear()
    assert normfuse.unfuse(fused) is fused and vars(fused).keys() == vars(stock).keys()
    fused(batch())
    assert not launches


def test_train_eval_and_frozen_layers_follow(models, launches):
    for change in (lambda m: m.eval(), lambda m: m.train(), lambda m: m.bn.eval().requires_grad_(False)):
        for model in models:
            change(model)
        launches.clear()
        assert_same_step(*models, batch())
        assert launches


def test_changing_batch_sizes_settle_on_one_graph(models, traces):
    for size in range(2, 16):
        assert_same_step(*models, batch(size))
    assert len(traces) == 2


def test_a_changed_momentum_or_a_replaced_layer_is_noticed(models):
    for momentum in (0.1, 0.3, 0.5):
        for model in models:
            model.bn.momentum = momentum
        assert_same_step(*models, batch())
    for model in models:
        model.bn2 = nn.Identity()
    assert_same_step(*models, batch())


@pytest.mark.parametrize("target", ["", "bn"])
def test_hooks_added_later_run(models, launches, target):
    assert_same_step(*models, batch())
    seen, handles = [], []
    for model in models:
        module = model.get_submodule(target)
        handles.append(module.register_forward_hook(lambda module, args, out: seen.append(module) or out * 2))
        handles.append(module.register_forward_pre_hook(lambda module, args: (args[0] + 1,)))
    launches.clear()
    assert_same_step(*models, batch())
    assert launches and seen == [model.get_submodule(target) for model in models]
    for handle in handles:
        handle.remove()
    assert_same_step(*models, batch())
    assert len(seen) == 2 and "forward" not in vars(models[0])


def test_a_backward_hook_sees_eagers_gradient(models):
    assert_same_step(*models, batch())
    seen = []
    for model in models:
        model.bn.register_full_backward_hook(lambda module, grad_in, grad_out: seen.append((grad_in, grad_out)))
    assert_same_step(*models, batch())
    torch.testing.assert_close(*seen)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda m: saved_and_loaded(copy.deepcopy(m))])
def test_a_copy_is_fused_and_independent(models, launches, duplicate):
    fused, stock = models
    assert_same_step(fused, stock, batch())
    twin = duplicate(fused)
    launches.clear()
    assert_same_step(twin, stock, batch())
    assert launches and (fused.bn.num_batches_tracked, twin.bn.num_batches_tracked) == (1, 2)


def test_a_pickle_names_only_the_public_function():
    data = pickle.dumps(normfuse.fuse(nn.BatchNorm1d(2)), protocol=2)
    names = [argument for _, argument, _ in pickletools.genops(data) if "normfuse" in str(argument)]
    assert names == ["normfuse fuse"]


def test_a_replica_runs_itself(models, launches):
    fused, _ = models
    replica = fused._replicate_for_data_parallel()
    replica.bn = copy.deepcopy(fused.bn)
    replica(batch())
    assert launches and (fused.bn.num_batches_tracked, replica.bn.num_batches_tracked) == (0, 1)


def replicated(model):
    replica = copy.copy(model)._replicate_for_data_parallel()
    vars(replica).update(model._parameters)  # As DataParallel does.
    return replica


def attributes_copied(model):
    clone = model.__new__(type(model))
    clone.__dict__ = vars(model) | {"_modules": dict(model._modules)}
    return clone


@pytest.mark.parametrize("clone", [replicated, attributes_copied])
def test_any_clone_of_the_attributes_runs_itself(models, launches, clone):
    fused, _ = models
    fused(batch())
    other = clone(fused)
    other.bn = clone(fused.bn)
    other.bn._buffers = copy.deepcopy(fused.bn._buffers)
    other.bn.register_forward_pre_hook(lambda module, args: None)
    launches.clear()
    other(batch())
    assert launches and (fused.bn.num_batches_tracked, other.bn.num_batches_tracked) == (1, 2)


@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_global_hook_added_later_sees_every_module(models, launches, kind):
    assert_same_step(*models, batch())
    seen = []
    with getattr(nn.modules.module, f"register_module_{kind}")(lambda module, *_: seen.append(type(module))):
        assert_same_step(*models, batch())
    assert len(seen) == 10 and seen[:5] == seen[5:]
    launches.clear()
    assert_same_step(*models, batch())
    assert launches


def test_numbers_that_change_at_every_step_are_traced_twice(traces, launches):
    model = Model(lambda m, x: m.dropout(two_blocks(m, x)))
    model.dropout = nn.Dropout()
    models = pair(model)
    for count in range(1, 14):
        for model in models:
            model.bn.momentum, model.bn2.eps, model.dropout.p = count / 20, count / 1000, count / 30
        launches.clear()
        assert_same_step(*models, batch())
        assert len(launches) == 8  # Two norms and two conversions, each way.
    assert len(traces) == 2


def test_many_models_of_one_class_are_all_fused(launches):
    for channels in range(1, 12):
        launches.clear()
        normfuse.fuse(nn.BatchNorm1d(channels).to(DEVICE))(torch.randn(3, channels, device=DEVICE))
        assert launches


def test_a_dropped_model_is_freed_at_once_with_its_recording(replays):
    fused, _ = pair(Net())
    fused(batch()).sum().backward()
    gc.collect()  # Tracing leaves garbage.
    fused(batch()).sum().backward()
    references = [weakref.ref(value) for value in (fused, fused.conv.weight, *recordings(fused))]
    del fused
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("kind", "name"), [(Model, "forward"), (nn.BatchNorm2d, "forward"), (nn.Conv2d, "_conv_forward")]
)
def test_a_method_that_is_patched_on_its_class_is_noticed(monkeypatch, models, launches, kind, name):
    assert_same_step(*models, batch())
    method = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: method(*arguments).sin())
    launches.clear()
    assert_same_step(*models, batch())
    assert launches


def test_lazy_modules_draw_eagers_numbers(launches):
    found = []
    for prepare in (normfuse.fuse, lambda model: model):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d()).to(DEVICE, torch.float64))
        found.append([model(batch()) for _ in range(2)])
    torch.testing.assert_close(*found)
    assert launches


def test_so_do_those_that_the_first_call_did_not_reach():
    found = []
    for prepare in (normfuse.fuse, lambda model: model):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(), nn.LazyLinear(2)).to(DEVICE, torch.float64))
        with pytest.raises(ValueError, match="4D"):
            model(batch()[0])
        found.append([model(batch()) for _ in range(2)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "stance", [{"stance": "eager_then_compile"}, {"stance": "aot_eager_then_compile"}, {"force_backend": "eager"}]
)
def test_it_runs_in_eager_under_a_stance_that_chooses_the_compiler(models, launches, stance):
    with torch.compiler.set_stance(**stance):
        for _ in range(2):
            assert_same_step(*models, batch())
    assert not launches and "set_stance" in normfuse.status(models[0])
    assert_same_step(*models, batch())
    assert launches


def test_a_hook_may_call_its_own_module(models, launches):
    def twice(module, args):
        if len(args[0]) == 3:
            return module(args[0][:2])

    for model in models:
        model.register_forward_pre_hook(twice)
    assert_same_step(*models, batch())
    assert launches and "forward" not in vars(models[0])


def test_a_copy_made_by_a_hook_runs_itself(models):
    copies = []
    with models[0].register_forward_pre_hook(lambda module, args: copies.append(copy.deepcopy(module))):
        models[0](batch())
    copies[0]._forward_pre_hooks.clear()
    copies[0](batch())
    assert [model.bn.num_batches_tracked for model in (models[0], copies[0])] == [1, 1]


@needs_torchscript
def test_a_fused_model_can_be_scripted():
    fused, stock = pair(torchvision.models.resnet.BasicBlock(4, 4))
    torch.testing.assert_close(torch.jit.script(fused)(x := batch()), stock(x))


@needs_torchscript
def test_a_scripted_part_runs_as_it_is(launches):
    models = pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)))
    for model in models:
        model[1] = torch.jit.script(model[1])
    assert_same_step(*models, batch())
    assert len(launches) == 2


@pytest.mark.parametrize(
    "bad", [lambda: batch(1)[..., :1, :1], lambda: batch()[:, :3], lambda: batch()[0], lambda: batch().float()]
)
def test_bad_input_raises_eagers_error_and_fusing_goes_on(models, launches, bad):
    errors = []
    for model in models:
        with pytest.raises((ValueError, RuntimeError)) as caught:
            model(bad())
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
    assert_same_step(*models, batch())
    assert launches


def test_an_error_after_a_graph_break_updates_no_buffer_twice():
    def wiring(m, x):
        y = m.bn(x)
        torch._dynamo.graph_break()
        return m.bn2(y[:, :3])

    models, x = pair(Model(wiring)), batch()
    for model in models:
        with pytest.raises(RuntimeError, match="should contain 3 elements"):
            model(x)
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("calls_a_step", [1, 2, 7])
def test_endless_recompiling_warns_and_leaves_the_parts_to_be_regions(traces, calls_a_step):
    fused, stock = pair(Model(lambda m, x: m.bn(x) * len(m.label)))
    with pytest.warns(RuntimeWarning, match="Model is no longer traced"):
        for count in range(14):
            fused.label = stock.label = "x" * count
            for _ in range(calls_a_step):
                assert_same_step(fused, stock, batch())
    assert len(traces) == 11 + 1


def test_dynamos_settings_are_left_alone(models):
    before = torch._dynamo.config.get_config_copy()
    models[0](batch())
    assert torch._dynamo.config.get_config_copy() == before


def flop_counted(model, x):
    with FlopCounterMode(display=False):
        return model(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        pytest.param(lambda model, x: torch.jit.trace(model, x, check_trace=False)(x), marks=needs_torchscript),
        lambda model, x: normfuse.unfuse(torch.fx.symbolic_trace(nn.Sequential(model)))(x),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
        flop_counted,
    ],
    ids=["compile", "export", "jit", "fx", "grad", "jvp", "dispatch mode"],
)
def test_it_steps_aside_for_other_tracers(models, launches, run):
    x = batch()
    torch.testing.assert_close(*(run(model.eval(), x) for model in models))
    assert not launches


def test_what_is_not_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="model has type function"):
        normfuse.fuse(two_blocks)
    compiled_in_place = nn.ReLU()
    compiled_in_place.compile()
    for model in (torch.compile(nn.ReLU()), compiled_in_place):
        with pytest.raises(ValueError, match="already compiled"):
            normfuse.fuse(model)


def test_explain_changes_nothing():
    model = nn.Sequential(nn.Dropout(), Model(two_blocks)).to(DEVICE, torch.float64)
    x = batch()
    state, buffers, generator = copy.deepcopy(model.state_dict()), list(model.buffers()), torch.get_rng_state()
    report = normfuse.explain(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(a is b for a, b in zip(buffers, model.buffers(), strict=True))
    assert torch.equal(generator, torch.get_rng_state())
    assert "batch_norm + add + relu: 1.bn2" in str(report) and "2 of 2 chains fused" in str(report)


def test_explain_keeps_no_model_alive():
    fused, _ = pair(Model(two_blocks))
    assert normfuse.explain(fused, batch()).fused
    references = [weakref.ref(value) for value in (fused, fused.bn, fused.conv.weight)]
    del fused
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_explain_says_why_not(monkeypatch):
    monkeypatch.setenv("NORMFUSE_BACKEND", "torch")
    report = normfuse.explain(pair(Model(lambda m, x: m.bn(x)))[0], batch())
    assert not report.fused
    assert [(entry.name, entry.reason[:14]) for entry in report.skipped] == [
        ("bn", "NORMFUSE_BACKE"),
        ("bn2", "it did not run"),
    ]


def test_on_the_cpu_a_fused_model_imports_neither_dynamo_nor_triton():
    result = run_python(
        "-Werror::RuntimeWarning",
        "-c",
        "import sys, torch, normfuse; normfuse.fuse(torch.nn.BatchNorm1d(2))(torch.randn(3, 2));"
        "assert not {'triton', 'torch._dynamo'} & set(sys.modules)",
    )
    assert result.returncode == 0, result.stderr
