"""Trains a small diffusion model and a small 3-D U-Net on generated balls, with and without `normfuse.fuse`.

The first has group norm with a time embedding, and predicts the noise in images of discs. The second has instance norm,
and segments a ball in a noisy volume. Without a GPU both runs use PyTorch's operators, unless TRITON_INTERPRET=1 and
NORMFUSE_BACKEND=triton are set.
"""

import argparse
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def balls(count, side, dims):
    """Masks of shape (count, 1, side, ...), each with one ball at a random place."""
    grid = torch.stack(torch.meshgrid([torch.linspace(0, 1, side, device=DEVICE)] * dims, indexing="ij"))
    centres, radii = torch.rand(count, dims + 1, *[1] * dims, device=DEVICE).split(dims, 1)
    return ((grid - centres).norm(dim=1, keepdim=True) < 0.2 + 0.3 * radii).float()


class TimeBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = (
            nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
        )
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x, time):
        return x + self.last(self.first(x) + self.time(time)[:, :, None, None])


class Diffusion(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.fine, self.coarse = nn.Conv2d(1, width, 3, padding=1), TimeBlock(width), TimeBlock(width)
        self.head = nn.Sequential(nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.Conv2d(2 * width, 1, 3, padding=1))

    def forward(self, x, time):
        x = self.fine(self.stem(x), time)
        return self.head(torch.cat([x, F.interpolate(self.coarse(F.avg_pool2d(x, 2), time), scale_factor=2)], 1))

    def loss(self, batch, side):
        images, time = 2 * balls(batch, side, 2) - 1, torch.rand(batch, 1, device=DEVICE)
        noise, angle = torch.randn_like(images), time[:, :, None, None] * torch.pi / 2
        return F.mse_loss(self(angle.cos() * images + angle.sin() * noise, time), noise)


class UNet3d(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fine, self.coarse, self.last = (
            nn.Sequential(nn.Conv3d(inputs, width, 3, stride, 1), nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU())
            for inputs, stride in ((1, 1), (width, 2), (2 * width, 1))
        )
        self.up, self.head = nn.ConvTranspose3d(width, width, 2, 2), nn.Conv3d(width, 1, 1)

    def forward(self, x):
        x = self.fine(x)
        return self.head(self.last(torch.cat([x, self.up(self.coarse(x))], 1)))

    def loss(self, batch, side):
        masks = balls(max(batch // 8, 1), side, 3)
        return F.binary_cross_entropy_with_logits(self(masks + torch.randn_like(masks)), masks)


def train(model, seed, options):
    """The mean loss of the first and of the last tenth of the steps."""
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in range(options.steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model.loss(options.batch, options.side)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    tenths = torch.stack(losses).chunk(10)
    return tenths[0].mean().item(), tenths[-1].mean().item()


def compare(kinds, description, width):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    for name, default in (("seeds", 5), ("steps", 200), ("width", width), ("batch", 32), ("side", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(vars(options).values()) < 1 or options.width % 4 or options.side % 4:
        parser.error("the numbers must be positive, and --width and --side multiples of 4")
    for kind in kinds:
        for name, prepare in (("unfused", lambda model: model), ("fused", normfuse.fuse)):
            model = prepare(kind(options.width).to(DEVICE))
            first, last = zip(*(train(model, seed, options) for seed in range(options.seeds)), strict=True)
            print(
                f"{kind.__name__}, {name}: loss {statistics.mean(first):.4f} to {statistics.mean(last):.5f} "
                f"({min(last):.5f} to {max(last):.5f} over the seeds)"
            )


if __name__ == "__main__":
    compare((Diffusion, UNet3d), __doc__, width=32)
