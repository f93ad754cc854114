"""A transformer's block, and the ways to wire it that several test files use."""

import torch
import torch.nn.functional as F
from support import randn
from torch import nn

from normfuse.graph.ir import effects

WIDTH = 12


class Block(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.norm, self.rms = wiring, nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.a, self.b, self.qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.gain, self.shift = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        return self.wiring(self, x)


def tokens(dtype=torch.float64):
    return randn(3, 8, WIDTH, dtype=dtype)


def mean(x):
    return x.mean(-1, keepdim=True)


def pre_norm(m, x):
    x = x + m.a(m.norm(x))
    x = x + m.b(F.gelu(m.a(m.rms(x))))
    return m.norm(x)


def post_norm(m, x):
    y = m.norm(F.dropout(m.a(x), 0.3) + x * 2)
    return m.norm(m.b(y) + y)


def scaled(m, x):
    y = m.a(x) * m.gain
    return m.norm(x + y * y.new_empty((len(y), 1, 1)).bernoulli_(0.7).div_(0.7))


def modulated(m, x):
    scale, shift, gate = m.qkv(x[:, 0]).chunk(3, 1)
    x = gate.unsqueeze(1) * m.a(x) + x
    return m.b(m.norm(x) * (1 + scale[:, None]) + shift[:, None]) * x


def windows(m, x):
    x = x.view(3, 2, 4, WIDTH)
    y = m.a(x.transpose(1, 2)).transpose(1, 2).contiguous().roll((1, 1), (1, 2))
    x = (x + y).reshape(3, -1, WIDTH)
    return m.b(m.norm(x)) * x


def permuted(m, x):
    images = x.view(3, 2, 4, WIDTH).permute(0, 3, 1, 2)
    for layer in (m.a, m.b):
        y = m.gain.view(-1, 1, 1) * layer(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y += images
        images = y
    return m.norm(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attend(q, k, v):
    return (q @ k.transpose(-1, -2)).softmax(-1) @ v


def unbound(m, x):
    return attend(*m.qkv(x).reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0))


def chunked(m, x):
    y = torch.addmm(m.qkv.bias, x.view(-1, WIDTH), m.qkv.weight.t()).view(3, 8, -1)
    q, k, _ = y.split(WIDTH, dim=2)
    return attend(q, k, x)


def three_linears(m, x):
    y = m.norm(x)
    q, k, v = (linear(y).view(3, 8, 3, 4).transpose(1, 2) for linear in (m.a, m.b, lambda y: F.linear(y, m.a.weight)))
    return m.b(attend(q, k, v).transpose(1, 2).reshape(x.shape).relu_()).tanh_()


def centred(m, x):
    variance = (x - mean(x)).pow(2).mean(-1, keepdim=True)
    return m.gain * ((x - mean(x)) / torch.sqrt(variance + 1e-3)) + m.shift


def over_channels(m, x, dim=1):
    x = (x + m.a(x)).view(3, 2, 4, WIDTH).permute(0, 3, 1, 2)
    centre = x.mean(dim, keepdim=True)
    y = (x - centre) / torch.sqrt((x - centre).pow(2).mean(dim, keepdim=True) + 1e-3)
    return F.gelu(m.gain[:, None, None] * y + m.shift[:, None, None])


def mixes_tokens(m, x):
    mixed = F.linear(m.norm(x).transpose(1, 2), m.a.weight[:8, :8], m.a.bias[:8]).transpose(1, 2)
    return m.b(m.norm(x + mixed))


def transposed_stream(m, x, ending=lambda m, x: m.norm(x)):
    x = x.view(3, WIDTH, 8).transpose(1, 2)
    x = x + m.a(m.norm(x))
    return ending(m, x + m.b(m.norm(x)))


def joins_biases(m, x):
    y = F.linear(x, weight=m.qkv.weight, bias=torch.cat((m.gain, m.shift.detach(), m.shift)))
    return attend(*y.reshape(3, 8, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0))


def calls(graph, name):
    return [node for node in graph.nodes if effects.is_call(node) and effects.name(node) == name]
