"""Trains a small residual network on scikit-learn's handwritten digits, with and without `normfuse.fuse`.

Needs scikit-learn, and matplotlib for --plot. The data are the test set of UCI's Optical Recognition of Handwritten
Digits, by E. Alpaydin and C. Kaynak. Without a GPU both runs use PyTorch's operators, unless TRITON_INTERPRET=1 and
NORMFUSE_BACKEND=triton are set.
"""

import argparse
import statistics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 64


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(
            *normalized(inputs, outputs, 3, stride), nn.ReLU(), *normalized(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*normalized(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return F.relu(self.main(x) + self.shortcut(x))


def normalized(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def network(width):
    blocks = (Block(width, width, 1), Block(width, 2 * width, 2))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10))
    return nn.Sequential(*normalized(1, width, 3, 1), nn.ReLU(), *blocks, *head)


def load(count):
    """Training images and labels, then the held-out ones."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:count, None] / 16).float(), torch.tensor(digits.target[:count])
    parts = train_test_split(range(len(labels)), test_size=0.25, random_state=0)
    return [tensor[part].to(DEVICE) for part in parts for tensor in (images, labels)]


def train(data, seed, fused, options):
    """Each epoch's mean loss, and the held-out accuracy."""
    images, labels, held_out, answers = data
    torch.manual_seed(seed)
    model = network(options.width).to(DEVICE, memory_format=torch.channels_last)
    if fused:
        normfuse.fuse(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    autocast, curve = torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"), []
    for _ in range(options.epochs):
        losses = []
        for batch in torch.randperm(len(labels))[: len(labels) // BATCH * BATCH].to(DEVICE).split(BATCH):
            optimizer.zero_grad()
            with autocast:
                loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        schedule.step()
        curve.append(torch.stack(losses).mean().item())
    with torch.no_grad(), autocast:
        return curve, (model.eval()(held_out).argmax(1) == answers).float().mean().item()


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, results), style in zip(runs.items(), ("-", "--"), strict=True):
        curves = torch.tensor([curve for curve, _ in results])
        epochs = range(1, curves.shape[1] + 1)
        axes.plot(epochs, curves.mean(0), style, label=name)
        axes.fill_between(epochs, curves.amin(0), curves.amax(0), alpha=0.15)
    axes.set(xlabel="epoch", ylabel="training loss", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=32, help="channels of the first block")
    parser.add_argument("--images", type=int, help="use only this many of the 1,797 images")
    parser.add_argument("--plot", metavar="PATH", help="draw the mean and the range of the loss curves")
    options = parser.parse_args()
    if min(options.seeds, options.epochs, options.width) < 1 or (options.images or 2 * BATCH) < 1.5 * BATCH:
        parser.error(f"the numbers must be positive, and --images at least {3 * BATCH // 2}")
    data, runs = load(options.images), {}
    for name in ("unfused", "fused"):
        runs[name] = [train(data, seed, name == "fused", options) for seed in range(options.seeds)]
        accuracies = [100 * accuracy for _, accuracy in runs[name]]
        last = statistics.mean(curve[-1] for curve, _ in runs[name])
        print(
            f"{name}: last loss {last:.4f}, held-out accuracy {statistics.mean(accuracies):.2f}% "
            f"({min(accuracies):.2f} to {max(accuracies):.2f})"
        )
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
