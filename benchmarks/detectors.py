"""Object detectors. The YOLO scripts need ultralytics."""

import itertools
import random

import torch
from torchvision.models import detection
from torchvision.ops import box_convert


def sgd(model):
    """The rate is that of a warm-up's start, at which untrained detectors stay finite."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-5, momentum=0.9)


def boxes(run, count):
    """Centres and sizes, as shares of the image."""
    centres, sizes = torch.rand(2, count, 2, device=run.device)
    return torch.cat([0.25 + 0.5 * centres, 0.1 + 0.4 * sizes], 1)


def yolo11s(run):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11s.yaml", verbose=False).train()
    model.args = get_cfg()  # The loss reads its weights here.
    return run.prepare(model)


def yolo_loss(run):
    def batch():
        images = run.images(32, 640).sigmoid()
        count = int(torch.randint(6 * len(images), 9 * len(images), ()))
        owners, classes = run.labels(len(images), count).sort().values, run.labels(80, count)
        return {
            "img": images,
            "batch_idx": owners.float(),
            "cls": classes.float()[:, None],
            "bboxes": boxes(run, count),
        }

    model = yolo11s(run)
    optimizer = sgd(model)
    for labelled in itertools.cycle([batch() for _ in range(3)]):
        optimizer.zero_grad()
        with run.autocast():
            losses, _ = model(labelled)
        losses.sum().backward()
        optimizer.step()
        run.tick(losses)


def _train(run, model, batches):
    optimizer = sgd(run.prepare(model))
    for images, targets in itertools.cycle(batches):
        optimizer.zero_grad()
        with run.autocast():
            losses = model(images, targets)
        sum(losses.values()).backward()
        optimizer.step()
        run.tick(*losses.values())


def faster_rcnn(run):
    """With ordinary batch norm. Image sizes and box counts change at every step, and repeat after 16."""
    draw = random.Random(0).randint

    def example():
        height, width, count = draw(360, 640), draw(360, 640), draw(1, 15)
        corners = box_convert(boxes(run, count), "cxcywh", "xyxy") * torch.tensor([width, height] * 2).to(run.device)
        return run.randn(3, height, width).sigmoid(), {"boxes": corners, "labels": 1 + run.labels(90, count)}

    small = {"min_size": 128, "max_size": 224, "box_batch_size_per_image": 8}
    model = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, **run.size({}, small))
    _train(run, model, [tuple(map(list, zip(example(), example(), strict=True))) for _ in range(16)])
