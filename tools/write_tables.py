"""Fills the docs' tables of figures from the JSON in benchmarks/. With --check it only says whether they agree.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function of this file.
"""

import functools
import json
import re
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CLASSIFIERS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "resnext50_32x4d": "ResNeXt-50",
    "densenet121": "DenseNet-121",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
    "cspdarknet53": "CSPDarknet-53",
    "dcgan": "DCGAN discriminator, batch 1,024",
}
AS_WRITTEN = ("resnet50", "mobilenet_v2")
VARIANTS = {
    "resnet50_float16": "ResNet-50, float16",
    "mobilenet_v2_float16": "MobileNetV2, float16",
    "vgg16_bn": "VGG-16 with batch norm, batch 128",
    "mlp_batch256": "`benchmarks/mlp.py`, batch 256",
    "mlp_batch65536": "`benchmarks/mlp.py`, batch 65,536",
}
COMPILED = {
    "resnet50": "ResNet-50",
    "resnet50_batch32": 'ResNet-50, batch 32, `mode="reduce-overhead"`',
    "mobilenet_v2": "MobileNetV2",
    "resnet50_inference": "ResNet-50, inference",
    "mobilenet_v2_inference": "MobileNetV2, inference",
}
SCRIPTS = {
    "lightning_module": "Lightning, `fuse` on the module",
    "lightning_backbone": "Lightning, `fuse` on the backbone",
    "accelerate": "accelerate",
    "trainer": "transformers' Trainer",
    "ddp": "DDP over NCCL, one rank, batch 32",
    "gin": "A PyG GIN, changing graph sizes",
    "dcgan": "DCGAN, both networks",
    "simclr": "SimCLR, two forward passes",
    "mlp": "A tabular MLP with dropout, batch 256",
    "ema": "An averaged copy, with evaluation",
    "float16": "float16, with gradient accumulation",
}
DETECTORS = {
    "yolo": "YOLO11s, the network alone, batch 32",
    "yolo_loss": "YOLO11s with its loss, batch 32",
    "retinanet": "RetinaNet with frozen norms, batch 8",
    "faster_rcnn": "Faster R-CNN, changing sizes, batch 2",
}


@functools.cache
def load(name):
    result = json.loads((ROOT / "benchmarks" / f"{name}.json").read_text())
    if result.get("replay_bytes"):  # `reserved_bytes` is measured with replay off.
        result["peers"]["normfuse"]["reserved_bytes"] = result["replay_bytes"]
    return result


def gib(peer, key):
    return f"{peer[key] / 2**30:.1f}"


def headline():
    yield "Model", "Eager ms", "torch.compile ms", "`fuse` ms", "vs eager", "vs torch.compile"
    for name in AS_WRITTEN:
        times = {peer: row["step_ms"] for peer, row in load(f"as_written/{name}")["peers"].items()}
        steps = (f"{times[peer]:.1f}" for peer in ("eager", "compile", "normfuse"))
        yield CLASSIFIERS[name], *steps, ratio(times, "eager"), ratio(times, "compile")


def as_written():
    memory = [model_row(f"as_written/{name}", "")[-2:] for name in AS_WRITTEN]
    for row, more in zip(headline(), [("Eager GiB", "Fused GiB"), *memory], strict=True):
        yield *row, *more


def model_row(name, label):
    eager, fused = (load(name)["peers"][peer] for peer in ("eager", "normfuse"))
    memory = (f"{gib(peer, 'peak_bytes')} / {gib(peer, 'reserved_bytes')}" for peer in (eager, fused))
    return label, f"{eager['step_ms']:.1f}", f"{fused['step_ms']:.1f}", f"{fused['speedup']:.2f}", *memory


def classifiers():
    large, small = (
        [load(name + end)["peers"]["normfuse"]["speedup"] for name in CLASSIFIERS] for end in ("", "_batch32")
    )
    yield "Model", "Eager ms", "Fused ms", "Speed-up", "Eager GiB", "Fused GiB", "Speed-up at batch 32"
    for (name, label), speedup in zip(CLASSIFIERS.items(), small, strict=True):
        yield *model_row(name, label), f"{speedup:.1f}"
    means = map(statistics.geometric_mean, (large, small))
    yield "Geometric mean", "", "", f"**{next(means):.2f}**", "", "", f"{next(means):.1f}"


def variants():
    yield "Model", "Eager ms", "Fused ms", "Speed-up", "Eager GiB", "Fused GiB"
    yield from (model_row(name, label) for name, label in VARIANTS.items())


def compiled():
    yield "Model", "torch.compile", "`fuse`", "The backend"
    for name, label in COMPILED.items():
        peers = load(name)["peers"]
        yield label, *(f"{peers[p]['speedup']:.2f}" if p in peers else "" for p in ("compile", "normfuse", "backend"))


def scripts():
    result = load("scripts/results")

    def rows(labels):
        for name, label in labels.items():
            row = result["scripts"][name]
            yield label, f"{row['eager_ms']:.1f}", f"{row['fused_ms']:.1f}", f"{row['speedup']:.2f}"

    yield "Script", "Eager ms", "Fused ms", "Speed-up"
    yield from rows(SCRIPTS)
    yield "Geometric mean of these", "", "", f"**{result['geometric_mean']:.2f}**"
    yield from rows(DETECTORS)


def ratio(times, peer):
    return f"{times[peer] / times['normfuse']:.2f}"


def operators(*starts):
    result = load("operators")
    yield "Case", "µs", "Of copy", "vs eager", "vs compile", "Forward vs compile"
    for row in result["cases"]:
        both = row["device_us"]
        if row["case"].startswith(starts) and ("wall_us" not in row or row["case"].startswith("linear")):
            share = row["floor_bytes"] / result["copy_bytes_per_second"] / both["normfuse"] * 1e6
            ratios = ratio(both, "eager"), ratio(both, "compile"), ratio(row["forward_us"], "compile")
            yield row["case"], f"{both['normfuse']:.0f}", f"{share:.0%}", *ratios


def batch_norm():
    return operators("bn")


def linear():
    return operators("linear")


def others():
    return operators("blend", "normalize", "soft_margin", "leaky_relu")


def cudnn():
    yield "Case", "cuDNN µs", "vs cuDNN", "Forward vs cuDNN"
    for row in load("operators")["cases"]:
        if "cudnn" in (both := row["device_us"]):
            yield row["case"], f"{both['cudnn']:.0f}", ratio(both, "cudnn"), ratio(row["forward_us"], "cudnn")


def small():
    yield "Case", "Wall µs", "vs eager", "vs compile", "Device time vs eager"
    for row in load("operators")["cases"]:
        if wall := row.get("wall_us"):
            ratios = f"{row['wall_speedup']:.2f}", ratio(wall, "compile"), ratio(row["device_us"], "eager")
            yield row["case"], f"{wall['normfuse']:.0f}", *ratios


def filled(match):
    head, *rows = (f"| {' | '.join(row)} |" for row in globals()[match[1]]())
    rule = "|---|" + "--:|" * (head.count("|") - 2)
    return "\n".join([f"<!-- table: {match[1]} -->", head, rule, *rows, "<!-- end -->"])


def main(check):
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        old = page.read_text(encoding="utf-8")
        new = re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", filled, old, flags=re.DOTALL)
        if new != old and check:
            sys.exit(f"{page.name} does not agree with the JSON: run tools/write_tables.py")
        if new != old:
            page.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main("--check" in sys.argv)
