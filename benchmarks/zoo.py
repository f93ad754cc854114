"""Whole models as their libraries define them, each with the batch that it is timed on."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from normfuse.bench.trainer import Trainer
from normfuse.runtime.compat.inductor import frozen_weights

os.environ["YOLO_OFFLINE"] = "1"


class Subject(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    arguments: Callable[[torch.Tensor], tuple[Any, ...]] = lambda x: (x,)
    mode: str | None = "reduce-overhead"
    """torch.compile's best that runs."""
    deploy: Callable[[Any], nn.Module] = lambda model: model
    """What its library does to it before inference."""


def _torchvision(name: str, **options: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        from torchvision.models import get_model

        return get_model(name, **options)

    return build


def _timm(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        from timm import create_model

        return create_model(name)

    return build


def _segmenter(architecture: str, encoder: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        from segmentation_models_pytorch import create_model

        return create_model(architecture, encoder, encoder_weights=None, classes=8)

    return build


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11s.yaml", verbose=False)


def _pointnet() -> nn.Module:
    model = nn.Sequential()
    for inputs, outputs in ((3, 64), (64, 64), (64, 128), (128, 1024)):
        model.extend([nn.Conv1d(inputs, outputs, 1), nn.BatchNorm1d(outputs), nn.ReLU()])
    head = [nn.Linear(1024, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 40)]
    return model.extend([nn.AdaptiveMaxPool1d(1), nn.Flatten(), *head])


def _retinanet() -> nn.Module:
    """With frozen batch norm, as when it is pretrained."""
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    pyramid = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, **pyramid)
    for name, module in backbone.named_modules():
        if name.endswith("bn3"):  # Untrained blocks would otherwise overflow.
            module.weight.fill_(0.2)
    return RetinaNet(backbone, num_classes=91)


def _with_boxes(images: torch.Tensor) -> tuple[Any, ...]:
    target = {"boxes": images.new_tensor([[40, 60, 400, 500], [100, 200, 600, 620]])}
    target["labels"] = images.new_tensor([3, 7], dtype=torch.int64)
    return list(images.sigmoid()), [dict(target) for _ in images]


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 4, 3, kernel_size=[3] * 5, strides=[1, 2, 2, 2, 2], upsample_kernel_size=[2] * 4)


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=32, in_channels=4, out_channels=3)


def _monai(name: str, *arguments: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        from monai.networks import nets

        return getattr(nets, name)(*arguments)

    return build


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _edsr() -> nn.Module:
    def conv(inputs: int = 64, outputs: int = 64) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    body = _Residual(*(_Residual(conv(), nn.ReLU(True), conv()) for _ in range(16)))
    doublings = [layer for _ in range(2) for layer in (conv(outputs=256), nn.PixelShuffle(2))]
    return nn.Sequential(conv(3), body, *doublings, conv(outputs=3))


def _ddpm() -> nn.Module:
    from diffusers import UNet2DModel

    down, up = (["DownBlock2D"] * 3 + ["AttnDownBlock2D"], ["AttnUpBlock2D"] + ["UpBlock2D"] * 3)
    widths = (128, 128, 256, 256)
    return UNet2DModel(down_block_types=down, up_block_types=up, block_out_channels=widths, attention_head_dim=64)


def _vae() -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)


def _transformer(name: str, **settings: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    return build


class _WithItsLoss(nn.Module):
    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = build()

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=text, labels=text).loss


def _language_model(name: str, **settings: Any) -> Callable[[], nn.Module]:
    return lambda: _WithItsLoss(_transformer(name, vocab_size=32000, use_cache=False, **settings))


def _words(x: torch.Tensor) -> tuple[Any, ...]:
    return (torch.randint(30000, x.shape[:2], device=x.device),)


def _dit() -> nn.Module:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=12, attention_head_dim=64, num_layers=12, sample_size=32)
    for module in model.modules():
        if hasattr(module, "dropout_prob"):
            module.dropout_prob = 0.0
    return model


def _whisper_encoder() -> nn.Module:
    return _transformer(
        "WhisperModel", d_model=512, encoder_layers=6, encoder_attention_heads=8, decoder_attention_heads=8
    )().encoder


def _images(batch: int, side: int = 224) -> tuple[int, ...]:
    return batch, 3, side, side


TUNED = {
    "resnet50": Subject(_torchvision("resnet50"), _images(256)),
    "regnetx_032": Subject(_timm("regnetx_032"), _images(256)),
    "densenet121": Subject(_torchvision("densenet121"), _images(96)),
    "mobilenet_v2": Subject(_torchvision("mobilenet_v2"), _images(192)),
    "efficientnet_b0": Subject(_timm("efficientnet_b0"), _images(192)),
    "convnext_tiny": Subject(_timm("convnext_tiny"), _images(128)),
    "r3d_18": Subject(_torchvision("r3d_18"), (32, 3, 16, 112, 112)),
    "pointnet": Subject(_pointnet, (128, 3, 2048)),
    "yolo11s": Subject(_yolo, _images(32, 640)),
    "retinanet": Subject(_retinanet, _images(8, 800), _with_boxes, mode=None),
    "deeplabv3": Subject(_torchvision("deeplabv3_resnet50", weights_backbone=None, aux_loss=True), _images(12, 512)),
    "unet_resnet34": Subject(_segmenter("unet", "resnet34"), _images(24, 512)),
    "dynunet": Subject(_dynunet, (2, 4, 128, 128, 128)),
    "segresnet": Subject(_segresnet, (2, 4, 96, 96, 96)),
    "basic_unet": Subject(_monai("BasicUNet", 3, 1, 14), (2, 1, 96, 96, 96)),
    "edsr_baseline": Subject(_edsr, _images(32, 96)),
    "ddpm_unet": Subject(_ddpm, _images(16, 128), lambda x: (x, torch.randint(1000, x.shape[:1], device=x.device))),
    "vae": Subject(_vae, _images(4, 256)),
}
HELD_OUT = {
    "googlenet": Subject(_torchvision("googlenet", init_weights=False, aux_logits=False), _images(256)),
    "shufflenet_v2": Subject(_torchvision("shufflenet_v2_x1_5"), _images(256)),
    "repvgg_a2": Subject(_timm("repvgg_a2"), _images(256)),
    "resnest26d": Subject(_timm("resnest26d"), _images(128)),
    "fpn_resnet18": Subject(_segmenter("fpn", "resnet18"), _images(32, 512)),
    "attention_unet": Subject(_monai("AttentionUnet", 3, 1, 4, (16, 32, 64, 128), (2, 2, 2)), (2, 1, 96, 96, 96)),
    "linknet_resnet18": Subject(_segmenter("linknet", "resnet18"), _images(32, 512)),
    "hrnet_w18_small": Subject(_timm("hrnet_w18_small"), _images(256)),
}
"""No rule was tuned on these."""
_DECODER = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_SEGFORMER = {"hidden_sizes": [64, 128, 320, 512], "drop_path_rate": 0.0, "num_labels": 19}
TRANSFORMERS = {
    "vit_b": Subject(_timm("vit_base_patch16_224"), _images(96)),
    "swin_t": Subject(_timm("swin_tiny_patch4_window7_224"), _images(96)),
    "dit_b": Subject(_dit, (64, 4, 32, 32), lambda x: (x, *torch.randint(1000, (2, len(x)), device=x.device))),
    "segformer_b1": Subject(_transformer("SegformerForSemanticSegmentation", **_SEGFORMER), _images(32, 512)),
    "bert_base": Subject(_transformer("BertModel", attention_probs_dropout_prob=0.0), (64, 256), _words),
    "llama": Subject(_language_model("LlamaForCausalLM", intermediate_size=2048, **_DECODER), (16, 1024), _words),
    "mixer_b16": Subject(_timm("mixer_b16_224"), _images(96)),
    "beit_b": Subject(_timm("beit_base_patch16_224"), _images(96)),
    "pvt_v2_b2": Subject(_timm("pvt_v2_b2"), _images(96)),
    "t5_small": Subject(_language_model("T5ForConditionalGeneration", decoder_start_token_id=0), (48, 256), _words),
    "whisper_encoder": Subject(_whisper_encoder, (24, 80, 3000)),
    "gpt_neox": Subject(_language_model("GPTNeoXForCausalLM", intermediate_size=3072, **_DECODER), (16, 1024), _words),
}
_QWEN = {"intermediate_size": 2048, "num_key_value_heads": 4, "head_dim": 64, **_DECODER}
HELD_OUT_TRANSFORMERS = {
    "caformer_s18": Subject(_timm("caformer_s18"), _images(96)),
    "eva02_small": Subject(_timm("eva02_small_patch14_224"), _images(128)),
    "twins_svt_small": Subject(_timm("twins_svt_small"), _images(128)),
    "clip_vision": Subject(_transformer("CLIPVisionModel", patch_size=16), _images(96)),
    "qwen3": Subject(_language_model("Qwen3ForCausalLM", **_QWEN), (16, 1024), _words),
    "distilbert": Subject(_language_model("DistilBertForMaskedLM"), (64, 256), _words),
}
INFERENCE = {
    "infer_resnet50_1": Subject(_torchvision("resnet50"), _images(1)),
    "infer_resnet50_256": Subject(_torchvision("resnet50"), _images(256)),
    "infer_efficientnet_b0": Subject(_timm("efficientnet_b0"), _images(128)),
    "infer_yolo11s": Subject(_yolo, _images(16, 640), deploy=lambda model: model.fuse(verbose=False)),
    "infer_unet_resnet34": Subject(_segmenter("unet", "resnet34"), _images(16, 512)),
    "infer_vae_decoder": Subject(lambda: _vae().decoder, (2, 4, 64, 64)),
}
HELD_OUT_INFERENCE = {
    "infer_regnety_016": Subject(_timm("regnety_016"), _images(128)),
    "infer_mnasnet": Subject(_torchvision("mnasnet1_0"), _images(128)),
    "infer_pspnet_resnet34": Subject(_segmenter("pspnet", "resnet34"), _images(16, 512)),
    "infer_deit_small": Subject(_timm("deit_small_patch16_224"), _images(128)),
}
SUBJECTS = TUNED | HELD_OUT | TRANSFORMERS | HELD_OUT_TRANSFORMERS | INFERENCE | HELD_OUT_INFERENCE


def _channels_last(value: Any) -> Any:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return value.contiguous(memory_format=formats.get(value.dim(), torch.contiguous_format))


def _trains(run: Any, subject: Subject, model: nn.Module, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    trainer = Trainer(run.fuse(model), list(arguments), run.dtype, run.device)
    if run.peer == "compile":
        trainer.model = torch.compile(model, mode=subject.mode)
    return trainer.step


def _infers(run: Any, subject: Subject, model: nn.Module, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    model = run.fuse(model)
    called = torch.compile(model, mode=subject.mode) if run.peer == "compile" else model
    return torch.no_grad()(lambda: called(*arguments))


def loop(run: Any, name: str) -> None:
    """Eager and `fuse` get the model as written, and torch.compile gets it in channels-last.

    Inference has no autocast: the weights are in the run's dtype, and torch.compile may freeze them.
    """
    subject, is_served = SUBJECTS[name], name in INFERENCE | HELD_OUT_INFERENCE
    model = subject.build().to(run.device).train()
    is_resized = name in TUNED | HELD_OUT
    shape = run.size(subject.shape, (2, subject.shape[1], *[64 if is_resized else n for n in subject.shape[2:]]))
    arguments = subject.arguments(run.randn(*shape))
    if is_served:
        # With the initial statistics, activations grow or vanish from layer to layer.
        torch.optim.swa_utils.update_bn([run.randn(8, *shape[1:])], model)
        model, arguments = subject.deploy(model.eval()).to(run.dtype), tuple(x.to(run.dtype) for x in arguments)
    if run.peer == "compile":
        model, arguments = model._apply(_channels_last), tree_map(_channels_last, arguments)
    step = (_infers if is_served else _trains)(run, subject, model, arguments)
    run.verified = model, arguments, torch.no_grad if is_served else run.autocast
    with frozen_weights() if is_served and run.peer == "compile" else contextlib.nullcontext():
        while True:
            if run.peer == "compile":
                torch.compiler.cudagraph_mark_step_begin()
            step()
            run.tick()
