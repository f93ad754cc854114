"""Tensors of a subclass: fused if it only carries metadata, and as in eager in any case."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from fuse_support import Model, batch, pair, two_blocks
from replay_support import Net
from torch import nn
from torch.utils.checkpoint import checkpoint

import normfuse


class Labelled(torch.Tensor):
    """As MONAI's: each result gets a copy of the first argument's metadata."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, *cls.arguments(function, args), kwargs)
        source = next((value for value in torch.utils._pytree.tree_leaves(args) if isinstance(value, cls)), None)
        for out in result if isinstance(result, tuple) else [result]:
            if isinstance(out, cls) and out is not source and hasattr(source, "notes"):
                out.notes = cls.passed_on(function, copy.deepcopy(source.notes))
        return cls.changed(function, result)

    arguments = staticmethod(lambda function, args: [args])
    passed_on = changed = staticmethod(lambda function, value: value)


class Logging(Labelled):
    passed_on = staticmethod(lambda function, notes: notes | {"calls": notes.get("calls", 0) + 1})


class Doubling(Labelled):
    changed = staticmethod(lambda function, result: result * 2 if function is torch.relu else result)


class DoublingInPlace(Labelled):
    changed = staticmethod(lambda function, result: result.mul_(2) if function is F.conv2d else result)


class Halving(Labelled):
    arguments = staticmethod(
        lambda function, args: [(args[0], args[1] / 2, *args[2:]) if function is F.conv2d else args]
    )


class Adding(Labelled):
    def __add__(self, other):
        return torch.add(self, other, alpha=2)


class Squaring(Labelled):
    def sin(self):
        return self.square()


def run(model, kind, x, number):
    torch.manual_seed(number)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = (leaf * 1).as_subclass(kind)
    given.notes = {"number": number, "affine": torch.eye(2) * number}
    outputs = model(given)
    outputs = [*(outputs if isinstance(outputs, tuple) else [outputs]), getattr(model, "kept", x)]
    plain = [out.as_subclass(torch.Tensor) for out in outputs]
    sum(out.sin().sum() for out in plain).backward()
    values = plain, list(map(vars, outputs)), leaf.grad, [p.grad for p in model.parameters()], model.state_dict()
    return list(map(type, outputs)), values


def states(models, kind):
    for number in range(4):
        x = batch()
        (kinds, found), (eagers_kinds, expected) = (run(model, kind, x, number) for model in models)
        assert kinds == eagers_kinds
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    return {row.name: row.state for row in normfuse.status(models[0]).regions}


def keeps(m, x):
    m.kept = two_blocks(m, x)
    return m.kept.sin() * x.size(0), m.conv.weight * 2


def test_a_carrier_is_fused_and_each_result_has_eagers_type_and_metadata(launches):
    assert states(pair(Model(keeps)), Labelled)[""] == "fused" and launches


def test_a_carrier_is_replayed(replays):
    assert states(pair(Net()), Labelled) == {"": "fused"} and len(replays) == 2


@pytest.mark.parametrize("kind", [Logging, Doubling, DoublingInPlace, Halving, Adding, Squaring])
def test_a_subclass_that_does_more_is_not_passed_by(kind):
    assert states(pair(Model(keeps)), kind)[""] != "fused"


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y * y.notes["number"],
        lambda y: y * (2 if hasattr(y, "notes") else 1),
        lambda y: y * (2 if isinstance(y, Labelled) else 1),
        lambda y: y * (2 if type(y) is torch.Tensor else 1),
        lambda y: y * y.sum().item(),
    ],
)
def test_a_model_that_looks_at_the_subclass_gets_it_and_its_parts_are_fused(ending):
    found = states(pair(nn.Sequential(Model(two_blocks), Model(lambda m, x: ending(x)))), Labelled)
    assert found[""] == "plain Python" and found["0"] == "fused"


def test_under_a_checkpoint_a_carrier_recomputes_as_it_computed():
    models = pair(Model(two_blocks))
    x = batch().as_subclass(Labelled)
    found = [torch.autograd.grad(checkpoint(m, x, use_reentrant=False).sum(), m.conv.weight) for m in models]
    torch.testing.assert_close(*found)


class Tagged(torch.Tensor):
    pass


def block(m, x):
    return torch.relu(m.bn(x))


def twice(wiring, make=lambda x, number: x.as_subclass(Tagged)):
    models = pair(Model(wiring))
    for number in range(2):
        x = batch()
        given = [make(x.clone(), number) for _ in models]
        results = [model(one) for model, one in zip(models, given, strict=True)]
    return zip(models, given, results, strict=True)


def values(tensor):
    return tensor.as_subclass(torch.Tensor)


def stores(m, x):
    m.kept = x
    return block(m, x)


@pytest.mark.parametrize(
    "wiring, pick",
    [
        (lambda m, x: (x, block(m, x)), lambda m, out: out[0]),
        (lambda m, x: {"image": x, "out": block(m, x)}, lambda m, out: out["image"]),
        (stores, lambda m, out: m.kept),
    ],
    ids=["tuple", "dict", "attribute"],
)
def test_the_input_escapes_with_its_type(wiring, pick):
    assert [type(pick(m, out)) for m, x, out in twice(wiring)] == [Tagged, Tagged]


def test_an_inner_hook_gets_the_subclass():
    found = []
    for model in pair(Model(block)):
        seen = {}
        model.bn.register_forward_hook(lambda m, given, out, seen=seen: seen.update(x=given[0]))
        for _ in range(3):
            model(batch().as_subclass(Tagged))
        found.append(type(seen["x"]))
    assert found == [Tagged, Tagged]


def matches(m, x):
    match x:
        case Tagged():
            return block(m, x) * 2
    return block(m, x)


@pytest.mark.parametrize(
    "wiring", [matches, lambda m, x: block(m, x) * (2 if Tagged in map(type, [x]) else 1)], ids=["match", "map_type"]
)
def test_a_test_of_the_type_sees_the_subclass(wiring):
    torch.testing.assert_close(*[values(out) for m, x, out in twice(wiring)])


def test_an_attribute_set_on_the_input_stays():
    def tags(m, x):
        x.tag = 3
        return block(m, x)

    assert [getattr(x, "tag", None) for m, x, out in twice(tags)] == [3, 3]


def test_an_input_changed_in_place_is_returned_itself():
    assert [out is x for m, x, out in twice(lambda m, x: x.add_(block(m, x * 2)))] == [True, True]


class Masked(torch.Tensor):
    """Keeps padding at zero after each ReLU, if the batch has any."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        if isinstance(out, cls) and isinstance(args[0], cls):
            mask = args[0].mask
            if mask is not None and function is torch.relu:
                with torch._C.DisableTorchFunctionSubclass():
                    out = (out * mask).as_subclass(cls)
            out.mask = mask
        return out


def test_a_subclass_that_acts_only_with_some_metadata():
    def make(x, number):
        x = x.as_subclass(Masked)
        x.mask = torch.tensor([1.0, 1.0, 0.0], device=x.device) if number else None
        return x

    torch.testing.assert_close(*[values(out) for m, x, out in twice(block, make)])


def test_tv_tensors_after_the_return_type_changes():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    models = pair(Model(lambda m, x: (block(m, x), x.clone())))
    with tv_tensors.set_return_type("TVTensor"):
        for model in models:
            model(tv_tensors.Image(batch()))
    assert [type(model(tv_tensors.Image(batch()))[1]) for model in models] == [tv_tensors.Image] * 2


def test_a_subclass_that_remembers_functions_keeps_no_result_alive():
    seen = []

    class Remembering(Labelled):
        changed = staticmethod(lambda function, result: seen.append(function) or result)

    model, _ = pair(Model(two_blocks))
    memory = [weakref.ref(model(batch().as_subclass(Remembering)).untyped_storage()) for _ in range(4)]
    gc.collect()
    assert not any(storage() is not None for storage in memory[1:]) and seen


class Gated(Labelled):
    """It acts on one function, and only for a value deep in its metadata."""

    @staticmethod
    def changed(function, result):
        acts = function is torch.relu and result.notes["number"] == 2
        return result * 2 if acts else result


def test_a_subclass_that_acts_only_for_some_values_in_its_metadata():
    assert states(pair(Model(keeps)), Gated)[""] == "plain Python"


class Padded(torch.Tensor):
    """Keeps padding at zero in each result that is as wide as its mask."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        if isinstance(out, cls):
            mask = args[0].mask
            with torch._C.DisableTorchFunctionSubclass():
                if function is torch.relu and out.shape[-1] == len(mask):
                    out = (out * mask).as_subclass(cls)
            out.mask = mask
        return out


def test_a_subclass_that_acts_on_only_some_calls_of_a_function():
    def make(x, number):
        x = x.as_subclass(Padded)
        x.mask = torch.zeros(2 if number else 100, device=x.device)
        return x

    results = twice(lambda m, x: torch.relu(block(m, x)[..., :2] + 1), make)
    torch.testing.assert_close(*[values(out) for m, x, out in results])


class Shortened(Labelled):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result - 1 if function is torch.Tensor.size and args[0].notes["number"] == 2 else result


def test_a_subclass_that_gives_another_size_for_some_metadata():
    assert states(pair(Model(keeps)), Shortened)[""] == "plain Python"


class Clipping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return out.clamp(max=100) if function is torch.relu and out.max() > 100 else out


def test_a_subclass_that_acts_only_for_some_values_in_the_tensor():
    results = twice(lambda m, x: torch.relu(m.bn(x) + x), lambda x, number: (x * 1000**number).as_subclass(Clipping))
    torch.testing.assert_close(*[values(out) for m, x, out in results])
