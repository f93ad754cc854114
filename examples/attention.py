"""Trains a small vision transformer and a small GPT on generated data, with and without `normfuse.fuse`.

The first has layer norm and GELU, and segments a disc in a noisy image. The second has RMS norm and a gated MLP, and
continues a random walk over 64 tokens. Without a GPU both runs use PyTorch's operators.
"""

import torch
import torch.nn.functional as F
from torch import nn
from unets import DEVICE, balls, compare

PATCH, HEADS, TOKENS, LONGEST = 4, 4, 64, 1024


class Block(nn.Module):
    def __init__(self, width, is_gpt):
        super().__init__()
        self.is_gpt, norm = is_gpt, nn.RMSNorm if is_gpt else nn.LayerNorm
        self.first, self.qkv, self.projection = norm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.second, self.up = norm(width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width if is_gpt else 4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_gpt)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        hidden = self.up(self.second(x))
        if self.is_gpt:
            gate, value = hidden.chunk(2, -1)
            return x + self.down(F.silu(gate) * value)
        return x + self.down(F.gelu(hidden))


class Transformer(nn.Module):
    def __init__(self, embedding, width, outputs, is_gpt):
        super().__init__()
        self.embedding, self.places = embedding, nn.Embedding(LONGEST, width)
        blocks = [Block(width, is_gpt) for _ in range(3)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, x):
        return self.body(self.embedding(x) + 0.1 * self.places.weight[: x.shape[1]])


class ViT(Transformer):
    def __init__(self, width):
        super().__init__(nn.Linear(PATCH**2, width), width, PATCH**2, is_gpt=False)

    def loss(self, batch, side):
        masks = F.unfold(balls(batch, side, 2), PATCH, stride=PATCH).transpose(1, 2).contiguous()
        return F.binary_cross_entropy_with_logits(self(masks + torch.randn_like(masks)), masks)


class GPT(Transformer):
    def __init__(self, width):
        super().__init__(nn.Embedding(TOKENS, width), width, TOKENS, is_gpt=True)

    def loss(self, batch, side):
        """Each step is one of two, so the loss cannot fall below log 2."""
        walks = (torch.randint(1, 3, (batch, 2 * side + 1), device=DEVICE).cumsum(1) * 7) % TOKENS
        return F.cross_entropy(self(walks[:, :-1].contiguous()).flatten(0, 1), walks[:, 1:].flatten())


if __name__ == "__main__":
    compare((ViT, GPT), __doc__, width=128)
