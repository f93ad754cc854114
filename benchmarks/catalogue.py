"""The benchmark suite's cases, and how the harness runs each."""

from typing import NamedTuple

CHECKED_STEPS = 12
"""The steps of a script whose results are compared with eager's."""


class Case(NamedTuple):
    module: str
    """The file with the function of the case's name. That of the zoo has one function for all its models."""
    first: int = 1
    """The steps that trace and compile."""
    warm_up: int = 80
    """The steps before timing, the first included. A region that is not replayed settles after about 60 calls."""
    period: int = 1
    """The steps after which the script repeats itself. A timed round is a multiple of it."""
    compiles: bool = False
    """Whether torch.compile is a peer."""


_MODELS = (
    "resnet50 mobilenet_v2 efficientnet_b0 convnext_tiny r3d_18 pointnet yolo11s retinanet deeplabv3 unet_resnet34 "
    "dynunet ddpm_unet vae googlenet shufflenet_v2 repvgg_a2 resnest26d fpn_resnet18 segresnet "
    "edsr_baseline basic_unet linknet_resnet18 hrnet_w18_small regnetx_032 densenet121 attention_unet"
)
ZOO = dict.fromkeys(_MODELS.split(), Case("zoo", warm_up=16, compiles=True))
_WITH_LAYER_NORM = (
    "vit_b swin_t dit_b segformer_b1 bert_base llama mixer_b16 beit_b t5_small whisper_encoder pvt_v2_b2 gpt_neox"
)
_UNTUNED = "caformer_s18 eva02_small twins_svt_small clip_vision qwen3 distilbert"
TRANSFORMERS = dict.fromkeys(f"{_WITH_LAYER_NORM} {_UNTUNED}".split(), Case("zoo", 2, warm_up=24, compiles=True))
_SERVED = "resnet50_1 resnet50_256 efficientnet_b0 yolo11s unet_resnet34 vae_decoder"
_UNTUNED_SERVED = "regnety_016 mnasnet pspnet_resnet34 deit_small"
INFERENCE = {f"infer_{name}": Case("zoo", warm_up=24, compiles=True) for name in f"{_SERVED} {_UNTUNED_SERVED}".split()}
SCRIPTS = {
    **dict.fromkeys(("lightning_module", "lightning_backbone", "accelerate", "trainer", "ddp"), Case("frameworks")),
    "gin": Case("loops", first=3, warm_up=53),
    **dict.fromkeys(("dcgan", "simclr", "mlp"), Case("loops")),
    "ema": Case("loops", period=10),
    "float16": Case("loops", period=4),
}
DETECTORS = {
    "yolo_loss": Case("detectors", first=2, warm_up=30),
    "faster_rcnn": Case("detectors", first=10, warm_up=60),
}
JOBS = {
    **dict.fromkeys(("segformer", "gpt2"), Case("jobs", first=2, warm_up=24)),
    "conformer_ctc": Case("jobs", first=60, warm_up=100, period=20),
    **dict.fromkeys(("nnunet", "edsr"), Case("jobs", first=10, warm_up=32, period=8)),
    "gan_r1": Case("jobs", first=2, warm_up=32, period=4),
    "yolo_multiscale": Case("jobs", first=33, warm_up=55, period=11),
    "tutorial_fp32": Case("jobs", first=24, warm_up=96, period=24),
    "serving": Case("jobs", first=2, warm_up=200, period=16),
}
OTHERS = {
    **dict.fromkeys(("dqn", "distillation", "adversarial", "separation"), Case("others", first=2, warm_up=24)),
    "text_lines": Case("others", first=24, warm_up=48, period=8),
    "bert": Case("others", first=12, warm_up=32, period=4),
}
UNREPLAYED = dict.fromkeys(("unreplayed_resnet50", "unreplayed_mobilenet_v3"), Case("others", warm_up=64))
CASES = ZOO | TRANSFORMERS | INFERENCE | SCRIPTS | DETECTORS | JOBS | OTHERS | UNREPLAYED
GROUPS = {
    "zoo": [*ZOO, *(f"{name}:{dtype}" for name in ("resnet50", "mobilenet_v2") for dtype in ("float16", "float32"))],
    "transformers": [*TRANSFORMERS],
    "inference": [*INFERENCE],
    "scripts": [*SCRIPTS, *DETECTORS],
    "jobs": [*JOBS, *OTHERS, *UNREPLAYED],
}
