"""Jobs with changing shapes, graph breaks, evaluation between steps, or no norm. The models are as written."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.parametrizations import spectral_norm


def descend(loss, optimizer, model=None, scaler=None):
    """With a `model`, its gradients are clipped."""
    optimizer.zero_grad()
    (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.unscale_(optimizer)
    if model is not None:
        clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer) if scaler else optimizer.step()
    if scaler:
        scaler.update()


def in_float16(run):
    run.dtype = run.size(torch.float16, torch.float32)
    return torch.amp.GradScaler(run.device, init_scale=256.0, enabled=not run.tiny)


def segformer(run):
    """SegFormer-B0 with its own loss. Its first call takes a lock."""
    import transformers

    small = {"depths": [1] * 4, "hidden_sizes": [8, 8, 10, 16], "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(num_labels=19, **run.size({}, small))
    model = run.fuse(transformers.SegformerForSemanticSegmentation(config).to(run.device).train())
    optimizer, (batch, side) = torch.optim.AdamW(model.parameters(), 6e-5), run.size((8, 512), (2, 32))
    batches = [(run.randn(batch, 3, side, side), run.labels(20, batch, side, side)) for _ in range(4)]
    for images, labels in itertools.cycle([(x, y.masked_fill(y == 19, 255)) for x, y in batches]):
        with run.autocast():
            loss = model(pixel_values=images, labels=labels).loss
        descend(loss, optimizer)
        run.tick(loss)


def conformer_ctc(run):
    """Four Conformer layers with SpecAugment and layer drop. The batches have 20 lengths."""
    import transformers

    width, layers, batch, shortest = run.size((512, 4, 6, 64000), (16, 2, 2, 4000))
    config = transformers.Wav2Vec2ConformerConfig(
        vocab_size=32, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=run.size(8, 2), conv_dim=(width,) * 7, position_embeddings_type="rotary",
        ctc_loss_reduction="mean", ctc_zero_infinity=True,
    )  # fmt: skip
    model = run.fuse(transformers.Wav2Vec2ConformerForCTC(config).to(run.device).train())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5)
    for lengths in itertools.cycle(torch.randint(shortest, 2 * shortest, (20, batch, 1))):
        mask = (torch.arange(int(lengths.max()), device=run.device) < lengths.to(run.device)).long()
        sound, text = run.randn(*mask.shape) * mask, 1 + run.labels(31, batch, run.size(60, 3))
        with run.autocast():
            loss = model(sound, attention_mask=mask, labels=text).loss
        descend(loss, optimizer, model)
        run.tick(loss)


def nnunet(run):
    """MONAI's nnU-Net with deep supervision, on tensors with metadata. Every eighth step validates by windows."""
    from monai.data import MetaTensor
    from monai.inferers import sliding_window_inference
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    torch.backends.cudnn.benchmark, scaler = True, in_float16(run)
    widths = run.size((32, 64, 128, 256, 320), (4, 4, 8, 8))
    patch, scan = run.size((80, 96, 96), (16, 8, 8)), run.randn(1, 1, *run.size((130, 150, 150), (20, 8, 12)))
    halvings = [2] * (len(widths) - 1)
    supervision = {"deep_supervision": True, "deep_supr_num": 2}
    model = DynUNet(3, 1, 3, [3] * len(widths), [1, *halvings], halvings, widths, res_block=True, **supervision)
    model, criterion = run.fuse(model.to(run.device)), DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.99, nesterov=True, weight_decay=3e-5)
    for step in itertools.count():
        volumes = run.randn(2, 1, *patch)
        labels = (volumes > 0).long() + (volumes > 1)
        with run.autocast():
            levels = model.train()(MetaTensor(volumes, meta={"step": step})).as_tensor().unbind(1)
            loss = sum(criterion(level, labels) / 2**depth for depth, level in enumerate(levels))
        descend(loss, optimizer, model, scaler)
        if step % 8 == 1:
            with torch.no_grad(), run.autocast():
                sliding_window_inference(scan, patch, 3, model.eval(), overlap=0.25, mode="gaussian")
        run.tick(loss)


class Rising(nn.Module):
    """A generator's block, whose norms get their scale and shift from the class."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, affine=False) for width in (inputs, outputs))
        self.styles = nn.ModuleList(nn.Embedding(10, 2 * width) for width in (inputs, outputs))
        self.convs = nn.ModuleList(nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1)
        for style in self.styles:
            nn.init.normal_(style.weight, std=0.02)

    def styled(self, index, x, classes):
        scale, shift = self.styles[index](classes)[..., None, None].chunk(2, 1)
        return F.relu(self.norms[index](x) * (1 + scale) + shift)

    def forward(self, x, classes):
        y = self.convs[0](F.interpolate(self.styled(0, x, classes), scale_factor=2))
        return self.convs[1](self.styled(1, y, classes)) + self.shortcut(F.interpolate(x, scale_factor=2))


class Falling(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        first, second = (spectral_norm(nn.Conv2d(width, outputs, 3, padding=1)) for width in (inputs, outputs))
        self.body = nn.Sequential(nn.LeakyReLU(0.2), first, nn.ReLU(), second, nn.AvgPool2d(2))
        self.shortcut = nn.Sequential(spectral_norm(nn.Conv2d(inputs, outputs, 1)), nn.AvgPool2d(2))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Painter(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.start = nn.Linear(128, 16 * widths[0])
        self.blocks = nn.ModuleList(itertools.starmap(Rising, itertools.pairwise(widths)))
        self.end = nn.Sequential(nn.BatchNorm2d(widths[-1]), nn.ReLU(), nn.Conv2d(widths[-1], 3, 3, 1, 1), nn.Tanh())

    def forward(self, noise, classes):
        x = self.start(noise).unflatten(1, (-1, 4, 4))
        for block in self.blocks:
            x = block(x, classes)
        return self.end(x)


class Judge(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.blocks = nn.Sequential(*itertools.starmap(Falling, itertools.pairwise([3, *widths])), nn.ReLU())
        self.score, self.classes = spectral_norm(nn.Linear(widths[-1], 1)), spectral_norm(nn.Embedding(10, widths[-1]))

    def forward(self, images, classes):
        features = self.blocks(images).sum((2, 3))
        return self.score(features)[:, 0] + (self.classes(classes) * features).sum(1)


def gan_r1(run):
    """A conditional GAN with spectral norm, at 64 pixels in float32. Every fourth step has a gradient penalty."""
    torch.backends.cudnn.benchmark, run.dtype = True, torch.float32
    widths, batch = run.size(([64, 128, 256, 512], 64), ([4], 4))
    painter = run.fuse(Painter([widths[-1], *reversed(widths)]).to(run.device))
    judge = run.fuse(Judge(widths).to(run.device))
    painting, judging = (torch.optim.Adam(model.parameters(), 5e-5, (0.0, 0.99)) for model in (painter, judge))
    for step in itertools.count():
        real = run.randn(batch, 3, *[4 << len(widths)] * 2).tanh().requires_grad_(step % 4 == 0)
        classes = run.labels(10, batch)
        with torch.no_grad():
            fake = painter(run.randn(batch, 128), classes)
        scores = judge.requires_grad_(True)(real, classes)
        mistakes = F.softplus(-scores).mean() + F.softplus(judge(fake, classes)).mean()
        if real.requires_grad:
            [slopes] = torch.autograd.grad(scores.sum(), real, create_graph=True)
            mistakes = mistakes + 2 * slopes.square().sum() / batch
        descend(mistakes, judging)
        caught = F.softplus(-judge.requires_grad_(False)(painter(run.randn(batch, 128), classes), classes)).mean()
        descend(caught, painting)
        run.tick(mistakes, caught)


class Edsr(nn.Module):
    """As in BasicSR, `forward` rebinds the mean."""

    def __init__(self, width, depth):
        super().__init__()

        def conv(inputs=width, outputs=width):
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.mean, self.first, self.middle = torch.tensor([0.45, 0.44, 0.4]).view(1, 3, 1, 1), conv(3), conv()
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(True), conv()) for _ in range(depth))
        doublings = [layer for _ in range(2) for layer in (conv(outputs=4 * width), nn.PixelShuffle(2))]
        self.last = nn.Sequential(*doublings, conv(outputs=3))

    def forward(self, x):
        self.mean = self.mean.type_as(x)
        x = y = self.first((x - self.mean) * 255.0)
        for block in self.blocks:
            y = y + block(y) * 1.0
        y = self.middle(y)
        y += x
        return self.last(y) / 255.0 + self.mean


def edsr(run):
    """Super-resolution, with no norm. Every eighth step validates on an image of another size, of eight."""
    model, (batch, side) = run.fuse(Edsr(*run.size((64, 16), (8, 4))).to(run.device)), run.size((32, 64), (2, 6))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.99))
    pairs = [(x, F.interpolate(x, scale_factor=4)) for x in run.randn(4, batch, 3, side, side).sigmoid()]
    for step, (small, large) in enumerate(itertools.cycle(pairs)):
        with run.autocast():
            loss = F.l1_loss(model.train()(small), large)
        descend(loss, optimizer)
        if step % 8 == 1:
            with torch.no_grad(), run.autocast():
                model.eval()(run.randn(1, 3, 2 * side + step % 64, 4 * side - step % 64 // 8).sigmoid())
        run.tick(loss)


def yolo_multiscale(run):
    """YOLOv8n with its loss and an averaged copy, in float16. The images have 11 sizes, from 320 to 640."""
    from detectors import boxes
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.torch_utils import ModelEMA

    model, batch = DetectionModel("yolov8n.yaml", nc=20, verbose=False).to(run.device).train(), run.size(16, 2)
    model.args, scaler = get_cfg(), in_float16(run)
    average, model = ModelEMA(model), run.fuse(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-4, 0.937, nesterov=True)
    for side in itertools.cycle(random.sample(range(320, 641, 32), 11) if not run.tiny else (64, 96)):
        count = random.randint(2 * batch, 7 * batch)
        labelled = {
            "img": run.randn(batch, 3, side, side).sigmoid(),
            "batch_idx": run.labels(batch, count).sort().values.float(),
            "cls": run.labels(20, count, 1).float(),
            "bboxes": boxes(run, count),
        }
        with run.autocast():
            loss = model(labelled)[0].sum() / batch
        descend(loss, optimizer, model, scaler)
        average.update(model)
        run.tick(loss)


def tutorial_fp32(run):
    """ResNet-34 at batch 32 in float32, with `.item()`. 16 batches train and 8 validate, and each last one is short."""
    import torchvision

    torch.backends.cudnn.benchmark, run.dtype = True, torch.float32
    model = run.fuse(torchvision.models.resnet34(num_classes=2).to(run.device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    batches = [(x.contiguous(), run.labels(2, len(x))) for x in (run.images(32) for _ in range(8))]
    for place, (images, labels) in itertools.cycle(enumerate(batches * 3)):
        count = len(images) * 5 // 8 if place in (15, 23) else len(images)
        with torch.set_grad_enabled(model.train(place < 16).training):
            loss = F.cross_entropy(model(images[:count]), labels[:count])
        if model.training:
            descend(loss, optimizer)
        loss.item()
        run.tick(loss)


def serving(run):
    """MobileNetV3 in float16 answers batches of 1 to 8 images, and sends each answer to the CPU."""
    import torchvision

    model, images = torchvision.models.mobilenet_v3_large().to(run.device), run.images(64).contiguous()
    torch.optim.swa_utils.update_bn([images], model)
    run.dtype = run.size(torch.float16, torch.float32)
    model, images = run.fuse(model.to(run.dtype).eval()), images.to(run.dtype)
    while True:
        first = random.randrange(max(len(images) - 8, 1))
        with torch.inference_mode():
            logits = model(images[first : first + random.randint(1, 8)]).float().cpu()
        run.tick(logits)


def gpt2(run):
    """A small GPT-2 with dropout and its own loss. It logs in `forward`."""
    import transformers

    width, layers, batch, length, words = run.size((384, 6, 32, 256, 8192), (12, 2, 2, 8, 32))
    config = transformers.GPT2Config(
        vocab_size=words, n_positions=length, n_embd=width, n_layer=layers, n_head=6, use_cache=False,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model = run.fuse(transformers.GPT2LMHeadModel(config).to(run.device).train())
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    for text in itertools.cycle(run.labels(words, 4, batch, length)):
        with run.autocast():
            loss = model(input_ids=text, labels=text).loss
        descend(loss, optimizer, model)
        run.tick(loss)
