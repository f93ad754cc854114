"""Makes the docs' tables and chart from the JSON in benchmarks/. With --check it only says whether the tables agree.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function of this file.
"""

import functools
import itertools
import re
import statistics
import sys
from pathlib import Path

from normfuse.bench import chart, report

ROOT = Path(__file__).parents[1]
ZOO = {
    "resnet50": "ResNet-50, batch 256",
    "mobilenet_v2": "MobileNetV2, batch 192",
    "efficientnet_b0": "EfficientNet-B0, batch 192",
    "r3d_18": "R3D-18, batch 32",
    "pointnet": "PointNet, batch 128",
    "yolo11s": "YOLO11s, batch 32",
    "retinanet": "RetinaNet with its loss, batch 8",
    "deeplabv3": "DeepLabV3, batch 12",
    "ddpm_unet": "Diffusion U-Net, batch 16",
    "unet_resnet34": "U-Net on ResNet-34, batch 24",
    "segresnet": "SegResNet (3-D), batch 2",
    "dynunet": "DynUNet (3-D), batch 2",
    "vae": "Diffusion autoencoder, batch 4",
    "edsr_baseline": "EDSR, batch 32",
    "regnetx_032": "RegNetX-3.2GF, batch 256",
    "densenet121": "DenseNet-121, batch 96",
    "basic_unet": "MONAI's BasicUNet (3-D), batch 2",
}
HELD_OUT = {
    "googlenet": "GoogLeNet, batch 256",
    "shufflenet_v2": "ShuffleNetV2 1.5x, batch 256",
    "repvgg_a2": "RepVGG-A2, batch 256",
    "resnest26d": "ResNeSt-26, batch 128",
    "fpn_resnet18": "FPN on ResNet-18, batch 32",
    "hrnet_w18_small": "HRNet-W18 small, batch 256",
    "linknet_resnet18": "LinkNet on ResNet-18, batch 32",
    "attention_unet": "Attention U-Net (3-D), batch 2",
}
TRANSFORMERS = {
    "vit_b": "ViT-B/16, batch 96",
    "swin_t": "Swin-T, batch 96",
    "dit_b": "DiT-B/2, batch 64",
    "segformer_b1": "SegFormer-B1, batch 32",
    "convnext_tiny": "ConvNeXt-T, batch 128",
    "bert_base": "BERT-base, 64 x 256 tokens",
    "llama": "Llama with 12 layers and its loss, 16 x 1,024 tokens",
    "mixer_b16": "MLP-Mixer-B/16, batch 96",
    "beit_b": "BEiT-B, batch 96",
    "pvt_v2_b2": "PVTv2-B2, batch 96",
    "t5_small": "T5-small with its loss, 48 x 256 tokens",
    "whisper_encoder": "Whisper-base's encoder, batch 24",
    "gpt_neox": "GPT-NeoX with 12 layers and its loss, 16 x 1,024 tokens",
}
HELD_OUT_TRANSFORMERS = {
    "caformer_s18": "CAFormer-S18, batch 96",
    "distilbert": "DistilBERT with its loss, 64 x 256 tokens",
    "qwen3": "Qwen3 with 12 layers and its loss, 16 x 1,024 tokens",
    "clip_vision": "CLIP's image encoder, batch 96",
    "eva02_small": "EVA-02-S, batch 128",
    "twins_svt_small": "Twins-SVT-S, batch 128",
}
COMPILED = {
    "resnet50": "ResNet-50",
    "resnet50_batch32": 'ResNet-50, batch 32, `mode="reduce-overhead"`',
}
INFERENCE = {
    "infer_resnet50_1": "ResNet-50, batch 1",
    "infer_resnet50_256": "ResNet-50, batch 256",
    "infer_efficientnet_b0": "EfficientNet-B0, batch 128",
    "infer_unet_resnet34": "U-Net on ResNet-34, batch 16",
    "infer_vae_decoder": "A diffusion autoencoder's decoder, batch 2",
    "infer_yolo11s": "YOLO11s with folded norms, batch 16",
}
HELD_OUT_INFERENCE = {
    "infer_regnety_016": "RegNetY-1.6GF, batch 128",
    "infer_pspnet_resnet34": "PSPNet on ResNet-34, batch 16",
    "infer_mnasnet": "MnasNet, batch 128",
    "infer_deit_small": "DeiT-S, batch 128",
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
    "yolo_loss": "YOLO11s with its loss, batch 32",
    "faster_rcnn": "Faster R-CNN, changing sizes, batch 2",
}
JOBS = {
    "segformer": "SegFormer-B0 with its loss",
    "gpt2": "A small GPT-2",
    "conformer_ctc": "A Conformer with layer drop, 20 lengths",
    "nnunet": "MONAI's nnU-Net on `MetaTensor`, with validation",
    "edsr": "EDSR, with validation",
    "gan_r1": "A GAN with spectral norm and a gradient penalty",
    "yolo_multiscale": "YOLOv8n with its loss, 11 sizes",
    "tutorial_fp32": "ResNet-34 in float32, with validation",
    "serving": "A MobileNetV3 server, batches of 1 to 8",
}
OTHERS = {
    "bert": "BERT, four lengths",
    "distillation": "Distillation, with hooks",
    "separation": "A Conv-TasNet",
    "adversarial": "Adversarial training",
    "text_lines": "Convolutions and an LSTM, eight widths",
    "dqn": "Reinforcement learning",
}


@functools.cache
def load(name):
    return report.read_json(ROOT / "benchmarks" / f"{name}.json")


def zoo_rows(labels, names=("zoo", "transformers", "inference")):
    for model, label in labels.items():
        for row in (row for name in names for row in load(name)["rows"] if row["model"] == model):
            yield label + ("" if row["dtype"] == "bfloat16" else f", {row['dtype']}"), row


def models(labels, digits=1):
    yield "Model", "Eager ms", "torch.compile ms", "`fuse` ms", "vs eager", "vs torch.compile", "Eager GiB", "Fused GiB"
    ratios = []
    for label, row in zoo_rows(labels):
        eager, compiled, fused = times = [row[peer]["ms"] for peer in ("eager", "compile", "fuse")]
        ratios += [compiled / fused] if row["dtype"] == "bfloat16" else []
        memory = (f"{row[peer]['reserved_gib']:.1f}" for peer in ("eager", "fuse"))
        yield label, *(f"{ms:.{digits}f}" for ms in times), f"{eager / fused:.2f}", f"{compiled / fused:.2f}", *memory
    yield "Geometric mean in bfloat16", "", "", "", "", f"**{statistics.geometric_mean(ratios):.2f}**", "", ""


zoo = functools.partial(models, ZOO)
held_out = functools.partial(models, HELD_OUT)
transformers = functools.partial(models, TRANSFORMERS)
held_out_transformers = functools.partial(models, HELD_OUT_TRANSFORMERS)
inference = functools.partial(models, INFERENCE, digits=2)
held_out_inference = functools.partial(models, HELD_OUT_INFERENCE, digits=2)


def headline():
    def mean(table):
        _, *rows, last = table()
        return f"**{last[5].strip('*')} times** ({sum('float' not in row[0] for row in rows)} models)"

    yield "", "Models that normfuse was tuned on", "Other models"
    yield "Training convolutional networks", mean(zoo), mean(held_out)
    yield "Training models with layer norm", mean(transformers), mean(held_out_transformers)
    yield "Inference", mean(inference), mean(held_out_inference)


def dtypes():
    yield "Against torch.compile", "bfloat16", "float16", "float32"
    for model in ("resnet50", "mobilenet_v2"):
        rows = (row for _, row in zoo_rows({model: ""}))
        yield ZOO[model].partition(",")[0], *(f"{row['compile']['ms'] / row['fuse']['ms']:.2f}" for row in rows)


def narrow_convolutions():
    """The sweep's first shapes. The others test the rules' borders."""
    yield "Input, and outputs", "Forward", "Input's gradient", "Weight's gradient", "vs cuDNN"
    times = {}
    for row in load("sweeps/narrow_convolutions")["rows"]:
        shape, own = row["shape"], row["tiles"] is not None
        sizes = shape["images"], shape["groups"] * shape["inputs"], *(size for size in shape["input"] if size > 1)
        label = f"{'x'.join(map(str, sizes))}, {shape['groups'] * shape['outputs']}"
        label += f", {shape['groups']} groups" * (shape["groups"] > 1) + ", stride 2" * (shape["stride"][2] > 1)
        label += f", {shape['filter'][1]}x{shape['filter'][2]}" * (shape["filter"][2] != 3)
        times.setdefault(label, {}).setdefault(row["pass"], {})[own] = row["us"]
    for label, passes in list(times.items())[:18]:
        cells = (
            f"{one[True]:.0f} / {one[False]:.0f}" if True in one else f"{one[False]:.0f}" for one in passes.values()
        )
        cudnn, ours = (sum(one.get(own, one[False]) for one in passes.values()) for own in (False, True))
        yield label, *cells, f"{cudnn / ours:.2f}"


def first_steps():
    yield "Model", "`fuse`, cold", "torch.compile, cold", "`fuse`, warm", "torch.compile, warm"
    for label, row in zoo_rows(ZOO, ["first_steps"]):
        cells = itertools.product(("first_step_s", "warm_first_step_s"), ("fuse", "compile"))
        yield label, *(f"{row[peer][key]:.1f}" for key, peer in cells)


def verification():
    yield "Model", "Seconds", "GiB"
    chosen = ("resnet50", "pointnet", "yolo11s", "deeplabv3", "ddpm_unet", "dynunet", "densenet121", "vit_b")
    for label, row in zoo_rows({model: (ZOO | TRANSFORMERS)[model] for model in chosen}):
        if row["dtype"] == "bfloat16":
            yield label, f"{row['verify_s']:.0f}", f"{row['verify_gib']:.1f}"


def draw_chart():
    device = load("zoo")["environment"]["device"]
    rows = (pair for pair in zoo_rows(ZOO) if pair[1]["dtype"] == "bfloat16")
    chart.plot([chart.suite_bar(label, device, row) for label, row in rows], ROOT / "docs/speedup.svg")


def compiled():
    yield "Model", "torch.compile", "`fuse`", "The backend"
    for name, label in COMPILED.items():
        peers = load(name)["peers"]
        yield label, *(f"{peers[peer]['speedup']:.2f}" for peer in ("compile", "normfuse", "backend"))


def script_rows(name, labels):
    rows = {row["model"]: row for row in load(name)["rows"]}
    return [(label, rows[model]) for model, label in labels.items()]


def scripts():
    def cells(label, row):
        return label, f"{row['eager']['ms']:.1f}", f"{row['fuse']['ms']:.1f}", f"{row['fuse']['speedup']:.2f}"

    rows = script_rows("scripts", SCRIPTS)
    mean = statistics.geometric_mean(row["fuse"]["speedup"] for _, row in rows)
    yield "Script", "Eager ms", "Fused ms", "Speed-up"
    yield from itertools.starmap(cells, rows)
    yield "Geometric mean of these", "", "", f"**{mean:.2f}**"
    yield from itertools.starmap(cells, script_rows("scripts", DETECTORS))


def with_memory(name, labels):
    rows = script_rows(name, labels)
    yield "Job", "Eager ms", "Fused ms", "Speed-up", "Eager GiB", "Fused GiB"
    for label, row in rows:
        times, memory = ([f"{row[peer][key]:.1f}" for peer in ("eager", "fuse")] for key in ("ms", "reserved_gib"))
        yield label, *times, f"{row['fuse']['speedup']:.2f}", *memory
    mean = statistics.geometric_mean(row["fuse"]["speedup"] for _, row in rows)
    yield "Geometric mean", "", "", f"**{mean:.2f}**", "", ""


def jobs():
    return with_memory("jobs", JOBS)


def other_jobs():
    return with_memory("jobs", OTHERS)


def unreplayed():
    labels = {"unreplayed_resnet50": "ResNet-50", "unreplayed_mobilenet_v3": "MobileNetV3"}
    return with_memory("jobs", labels)


def ratio(times, peer):
    return f"{times[peer] / times['normfuse']:.2f}"


def operators(*starts):
    result = load("operators")
    yield "Case", "µs", "Of copy", "vs eager", "vs compile", "Forward vs compile"
    for row in result["cases"]:
        both = row["device_us"]
        if row["case"].startswith(starts) and ("wall_us" not in row or row["case"].startswith(("linear", "in+"))):
            share = row["floor_bytes"] / result["copy_bytes_per_second"] / both["normfuse"] * 1e6
            ratios = ratio(both, "eager"), ratio(both, "compile"), ratio(row["forward_us"], "compile")
            yield row["case"], f"{both['normfuse']:.0f}", f"{share:.0%}", *ratios


def batch_norm():
    return operators("bn")


def group_norm():
    return operators("gn", "in+")


def linear():
    return operators("linear")


def others():
    return operators("blend", "normalize", "soft_margin", "leaky_relu")


def along_rows():
    result = load("operators")
    yield "Case", "µs", "Of copy", "vs eager", "vs compile", "vs Liger", "Forward vs Liger"
    for row in (row for row in result["cases"] if "liger" in row["device_us"]):
        both = row["device_us"]
        share = row["floor_bytes"] / result["copy_bytes_per_second"] / both["normfuse"] * 1e6
        ratios = (*(ratio(both, peer) for peer in ("eager", "compile", "liger")), ratio(row["forward_us"], "liger"))
        yield row["case"], f"{both['normfuse']:.0f}", f"{share:.0%}", *ratios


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
    if not check:
        draw_chart()


if __name__ == "__main__":
    main("--check" in sys.argv)
