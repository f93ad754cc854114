"""Scripts on which nothing was tuned, and two that show what a call costs the CPU when it is not replayed."""

import copy
import itertools
import os
import random

import torch
import torch.nn.functional as F
import torchvision
from jobs import descend
from torch import nn


def dqn(run):
    """Reinforcement learning: four moves at batch 1, then a step at batch 32 against a target network."""
    layers = [nn.Conv2d(4, 32, 8, 4), nn.GroupNorm(4, 32), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.GroupNorm(4, 64)]
    layers += [nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]
    run.dtype, policy = torch.float32, run.fuse(nn.Sequential(*layers, nn.Linear(512, 6)).to(run.device))
    target, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters(), 1e-4)
    batch = run.size(32, 2)
    for step in itertools.count():
        with torch.no_grad():
            for _ in range(4):
                policy(run.randn(1, 4, 84, 84)).argmax().item()
            goal = run.randn(batch) + 0.99 * target(run.randn(batch, 4, 84, 84)).amax(1)
        values = policy(run.randn(batch, 4, 84, 84)).gather(1, run.labels(6, batch, 1))
        descend(loss := F.smooth_l1_loss(values[:, 0], goal), optimizer, policy)
        if step % 10 == 0:
            target.load_state_dict(policy.state_dict())
        run.tick(loss)


def distillation(run):
    """ResNet-18 learns the logits of a frozen ResNet-34, and its features, which hooks collect."""
    student = run.fuse(torchvision.models.resnet18().to(run.device))
    teacher, features = run.fuse(torchvision.models.resnet34().to(run.device).eval()), {}
    for name, model in (("student", student), ("teacher", teacher)):
        model.layer3.register_forward_hook(lambda _, __, out, name=name: features.__setitem__(name, out))
    optimizer = torch.optim.SGD(student.parameters(), 1e-3, 0.9)
    for images in itertools.cycle([run.images().contiguous() for _ in range(2)]):
        with run.autocast():
            with torch.no_grad():
                wanted = F.softmax(teacher(images) / 100, 1)
            loss = F.cross_entropy(student(images), wanted)
            loss = loss + F.mse_loss(*(F.normalize(features.pop(name).float()) for name in ("student", "teacher")))
        descend(loss, optimizer)
        run.tick(loss)


def adversarial(run):
    """Three steps of an attack in evaluation mode, then one of training, on 32-pixel images."""
    model, batch = run.fuse(torchvision.models.resnet18(num_classes=10).to(run.device)), run.size(128, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
    while True:
        images, labels = run.randn(batch, 3, 32, 32), run.labels(10, batch)
        for _ in range(3):
            with run.autocast():
                loss = F.cross_entropy(model.eval()(images.requires_grad_()), labels)
            images = images.detach() + torch.autograd.grad(loss, images)[0].sign() / 255
        with run.autocast():
            loss = F.cross_entropy(model.train()(images), labels)
        descend(loss, optimizer)
        run.tick(loss)


class Reader(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d((2, 1)))
                for a, b in itertools.pairwise([1, *widths])
            )
        )
        self.recurrent, self.letters = nn.LSTM(2 * widths[-1], 128, bidirectional=True), nn.Linear(256, 40)

    def forward(self, lines):
        columns = self.stages(lines).flatten(1, 2).permute(2, 0, 1)
        return self.letters(self.recurrent(columns)[0]).log_softmax(2)


def text_lines(run):
    """Convolutions, an LSTM and CTC in float32, on lines of eight widths."""
    run.dtype, model = torch.float32, run.fuse(Reader(run.size([32, 64, 128, 128], [4] * 4)).to(run.device))
    optimizer, batch = torch.optim.Adam(model.parameters(), 1e-4), run.size(32, 2)
    for width in itertools.cycle(random.sample(range(96, 224, 16), 8)):
        scores = model(run.randn(batch, 1, 32, width))
        descend(loss := F.ctc_loss(scores, 1 + run.labels(39, batch, 12), [width] * batch, [12] * batch), optimizer)
        run.tick(loss)


def bert(run):
    """Six layers classify sentences. Each batch is padded to a multiple of 16 words."""
    import transformers

    small = {"hidden_size": 12, "intermediate_size": 16}
    config = transformers.BertConfig(num_hidden_layers=run.size(6, 2), vocab_size=8000, **run.size({}, small))
    model = run.fuse(transformers.BertForSequenceClassification(config).to(run.device).train())
    optimizer, batch = torch.optim.AdamW(model.parameters(), 2e-5), run.size(32, 2)
    for length in itertools.cycle((64, 128, 48, 96)):
        mask = torch.arange(length, device=run.device) < length - 1 - run.labels(length // 2, batch, 1)
        with run.autocast():
            loss = model(run.labels(8000, batch, length), mask.long(), labels=run.labels(2, batch)).loss
        descend(loss, optimizer, model)
        run.tick(loss)


class Separator(nn.Module):
    def __init__(self, width, depth):
        super().__init__()

        def block(dilation):
            wide = 2 * width
            filters = nn.Conv1d(wide, wide, 3, padding=dilation, dilation=dilation, groups=wide)
            first, second = ([nn.PReLU(), nn.GroupNorm(1, wide)] for _ in range(2))
            return nn.Sequential(nn.Conv1d(width, wide, 1), *first, filters, *second, nn.Conv1d(wide, width, 1))

        self.encoder, self.decoder = nn.Conv1d(1, width, 16, 8), nn.ConvTranspose1d(width, 1, 16, 8)
        self.blocks = nn.ModuleList(block(2 ** (place % 6)) for place in range(depth))

    def forward(self, sound):
        x = frames = self.encoder(sound).relu()
        for block in self.blocks:
            x = x + block(x)
        return self.decoder(frames * x.sigmoid())


def separation(run):
    """A Conv-TasNet, with dilated depthwise filters in 1-D."""
    model = run.fuse(Separator(*run.size((128, 12), (4, 2))).to(run.device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    while True:
        voice, noise = run.randn(2, *run.size((8, 1, 32000), (2, 1, 160)))
        with run.autocast():
            loss = F.mse_loss(model(voice + noise), voice)
        descend(loss, optimizer, model)
        run.tick(loss)


def _unreplayed(run, name):
    os.environ["NORMFUSE_REPLAY"] = "0"
    model = run.fuse(torchvision.models.get_model(name).to(run.device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, fused=True)
    images, labels = run.images(4, 64).contiguous(), run.labels(1000, 4)
    while True:
        with run.autocast():
            loss = F.cross_entropy(model(images), labels)
        descend(loss, optimizer)
        run.tick(loss)


def unreplayed_resnet50(run):
    _unreplayed(run, "resnet50")


def unreplayed_mobilenet_v3(run):
    _unreplayed(run, "mobilenet_v3_large")
