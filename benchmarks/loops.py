"""Training loops written by hand."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils


def resnet18(**options):
    import torchvision

    return torchvision.models.resnet18(**options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)


def dense(inputs, outputs):
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]


def gin(run):
    """Five layers, on batches of 128 graphs the size of small molecules. No two batches have the same size."""
    from torch_geometric.nn import GINConv, global_add_pool

    class GIN(nn.Module):
        def __init__(self, features=32, width=128):
            super().__init__()
            layers = (nn.Sequential(*dense(n, width), *dense(width, width)) for n in [features] + [width] * 4)
            self.convs = nn.ModuleList(map(GINConv, layers))
            self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, 10))

        def forward(self, x, edge_index, batch):
            for conv in self.convs:
                x = conv(x, edge_index)
            return self.head(global_add_pool(x, batch))

    def graphs(nodes, count=128):
        batch = torch.arange(nodes) * count // nodes
        sources = torch.randint(nodes, (nodes,))
        firsts, sizes = torch.searchsorted(batch, batch[sources]), batch.bincount()[batch[sources]]
        edges = torch.stack([sources, firsts + torch.randint(1 << 20, (nodes,)) % sizes])
        edge_index = torch.cat([edges, edges.flip(0)], 1)
        return run.randn(nodes, 32), edge_index.to(run.device), batch.to(run.device), run.labels(10, count)

    model = run.prepare(GIN())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    sizes = random.Random(0).sample(run.size(range(2800, 3800), range(300, 600)), 100)
    for x, edge_index, batch, y in itertools.cycle([graphs(nodes) for nodes in sizes]):
        optimizer.zero_grad()
        with run.autocast():
            loss = F.cross_entropy(model(x, edge_index, batch), y)
        loss.backward()
        optimizer.step()
        run.tick(loss)


def dcgan(run):
    """For 64-pixel images."""
    widths = [run.size(64, 8) * factor for factor in (1, 2, 4, 8)]
    up = [nn.ConvTranspose2d(100, widths[-1], 4, bias=False), nn.BatchNorm2d(widths[-1]), nn.ReLU(True)]
    for a, b in itertools.pairwise(reversed(widths)):
        up += [nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU(True)]
    down = [nn.Conv2d(3, widths[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for a, b in itertools.pairwise(widths):
        down += [nn.Conv2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2, True)]
    generator = run.prepare(nn.Sequential(*up, nn.ConvTranspose2d(widths[0], 3, 4, 2, 1, bias=False), nn.Tanh()))
    discriminator = run.prepare(nn.Sequential(*down, nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Flatten(0)))
    optimizer_g, optimizer_d = (
        torch.optim.Adam(model.parameters(), lr=2e-5, betas=(0.5, 0.999)) for model in (generator, discriminator)
    )

    def judged(images, label):
        with run.autocast():
            logits = discriminator(images)
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    for real in itertools.cycle([run.images(side=64).tanh() for _ in range(4)]):
        optimizer_d.zero_grad()
        with run.autocast():
            fake = generator(run.randn(len(real), 100, 1, 1))
        loss_d = judged(real, 1) + judged(fake.detach(), 0)
        loss_d.backward()
        optimizer_d.step()
        optimizer_g.zero_grad()
        loss_g = judged(fake, 1)
        loss_g.backward()
        optimizer_g.step()
        run.tick(loss_d, loss_g)


def simclr(run):
    model = resnet18()
    model.fc = nn.Sequential(*dense(512, 512), nn.Linear(512, 128))
    optimizer = sgd(run.prepare(model))
    views = [(x, x + run.images()) for x in (run.images() for _ in range(2))]
    count = len(views[0][0])
    partners = torch.arange(2 * count, device=run.device).roll(count)
    itself = torch.eye(2 * count, dtype=torch.bool, device=run.device)
    for first, second in itertools.cycle(views):
        optimizer.zero_grad()
        with run.autocast():
            z = F.normalize(torch.cat([model(first), model(second)]))
            loss = F.cross_entropy((z @ z.T / 0.5).masked_fill(itself, -torch.inf), partners)
        loss.backward()
        optimizer.step()
        run.tick(loss)


def mlp(run):
    """On 256 rows of 100 features."""
    width, rows = run.size(512, 16), run.size(256, 32)
    layers = [layer for n in (100, width, width, width) for layer in (*dense(n, width), nn.Dropout(0.1))]
    model = run.prepare(nn.Sequential(*layers, nn.Linear(width, 10)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for x, y in itertools.cycle([(run.randn(rows, 100), run.labels(10, rows)) for _ in range(16)]):
        optimizer.zero_grad()
        with run.autocast():
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        run.tick(loss)


def ema(run):
    """The averaged copy is updated at every step, and evaluated on four batches at every tenth."""
    model = run.prepare(resnet18())
    averaged = run.watch(swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))).eval()
    optimizer, validation = sgd(model), run.image_batches()
    for step, (x, y) in enumerate(itertools.cycle(run.image_batches())):
        optimizer.zero_grad()
        with run.autocast():
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        averaged.update_parameters(model)
        scores = []
        if step % 10 == 0:
            with torch.no_grad(), run.autocast():
                scores = [F.cross_entropy(averaged(images), labels) for images, labels in validation]
        run.tick(loss, *scores)


def float16(run):
    """A step is one batch. Four of them make an update."""
    run.dtype = torch.float16
    model = run.prepare(resnet18())
    optimizer, scaler = sgd(model), torch.amp.GradScaler(run.device)
    for step, (x, y) in enumerate(itertools.cycle(run.image_batches()), 1):
        with run.autocast():
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss / 4).backward()
        if step % 4 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        run.tick(loss)
