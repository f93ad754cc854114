"""PyTorch's own attention and encoder, whose paths for inference have other results at padded positions."""

import contextlib
import copy
import types

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn

import normfuse

MASKS = {
    "on the right": [[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]],
    "on the left": [[1, 1, 0, 0, 0], [0, 0, 0, 0, 0]],
    "a whole sample": [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]],
}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Padded(nn.Module):
    def __init__(self, part, wiring):
        super().__init__()
        self.norm, self.part, self.wiring = nn.BatchNorm1d(5), part, wiring

    def forward(self, x, padding):
        return self.wiring(self.part, self.norm(x), padding)


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, **options)


def encodes(part, x, padding):
    return part(x, src_key_padding_mask=padding)


def attends(part, x, padding):
    out, weights = part(x, x, x, key_padding_mask=padding, need_weights=False)
    return out.view(2, -1), weights is None, part(x, x, x, key_padding_mask=padding)[1]


def attends_after_dropout(part, x, padding):
    return part(F.dropout(x, 0.1, part.training), x, x, key_padding_mask=padding, need_weights=False)[0]


MODELS = {
    "dropout": lambda: Padded(nn.MultiheadAttention(16, 2, batch_first=True), attends_after_dropout),
    "encoder": lambda: Padded(encoder(), encodes),
    "encoder in a sequence": lambda: Padded(nn.ModuleList([encoder()]), lambda part, *given: encodes(part[0], *given)),
    "no check": lambda: Padded(encoder(mask_check=False), encodes),
    "attention": lambda: Padded(nn.MultiheadAttention(16, 2, batch_first=True), attends),
}


def both(stock):
    return normfuse.fuse(copy.deepcopy(stock.to(DEVICE).eval())), stock


@pytest.mark.parametrize("name", MODELS)
def test_padded_positions_have_eagers_values(name):
    models, x = both(MODELS[name]()), randn(2, 5, 16)
    for mask in [*MASKS.values(), None]:
        padding = mask and torch.tensor(mask, dtype=torch.bool, device=DEVICE)
        with torch.no_grad():
            found = [model(x, padding) for model in models]
        torch.testing.assert_close(*found, equal_nan=True, check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("options", "has_gradients"), [({}, True), ({"enable_nested_tensor": False}, False)])
def test_an_encoder_that_makes_no_nested_tensor_is_traced_whole(options, has_gradients):
    models, x = both(Padded(encoder(**options), encodes)), randn(2, 5, 16)
    for mask in ("on the right", "on the left"):
        with torch.set_grad_enabled(has_gradients):
            found = [model(x, torch.tensor(MASKS[mask], dtype=torch.bool, device=DEVICE)) for model in models]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert [(row.name, row.traces) for row in normfuse.status(models[0]).regions] == [("", 1)]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [Tagged, torch.Tensor])
def test_a_subclass_or_a_default_device_keeps_eagers_slow_path(kind):
    models, x = both(MODELS["dropout"]()), randn(2, 5, 16).as_subclass(kind)
    padding = torch.tensor(MASKS["a whole sample"], dtype=torch.bool, device=DEVICE)
    with torch.no_grad(), contextlib.nullcontext() if kind is Tagged else torch.device(DEVICE):
        for _ in range(3):
            torch.testing.assert_close(*(m(x, padding) for m in models), check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_nested_tensor_is_left_to_eager(replays, is_held):
    class Takes(nn.Sequential):
        def forward(self, x):
            return super().forward(x.held if is_held else x)

    models = both(Takes(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU()))
    dense, nested = randn(2, 5, 16), torch.nested.nested_tensor([randn(3, 16), randn(5, 16)])
    for x in [dense] * 4 + [nested] * 3 + [dense]:
        with torch.no_grad():
            torch.testing.assert_close(*(m(types.SimpleNamespace(held=x) if is_held else x).unbind() for m in models))
