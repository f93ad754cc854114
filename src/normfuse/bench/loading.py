"""Finds the model that a NAME on the command line stands for, and makes its inputs."""

import copy
import difflib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from normfuse.bench.errors import BenchError, users_code
from normfuse.graph.capture.install import check_model

_IMAGE_SIZE, _SEGMENTATION_SIZE = 224, 520
_FRAMES, _BOXES, _KEYPOINTS = 16, 4, 17
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass
class Workload:
    name: str
    model: nn.Module
    inputs: Callable[[int], list[Any]]
    """Makes the arguments for a batch size. A file's `get_inputs` ignores it."""
    batched: bool
    task: str = ""
    """For torchvision's larger models: "detection", "segmentation" or "video"."""

    @property
    def without_normfuse(self) -> str:
        return f"without normfuse, {self.name}"

    def comparable(self) -> "Workload":
        """The part whose results two runs share. Rounding changes which boxes a detector picks."""
        if self.task != "detection":
            return self
        backbone = self.model.get_submodule("backbone")
        return Workload(f"{self.name}'s backbone", backbone, lambda batch: self.inputs(batch)[:1], True, self.task)

    def place(self, device: str, channels_last: bool) -> None:
        formats = _CHANNELS_LAST if channels_last else {}

        def moved(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(moved, value))
            if type(value) is dict:
                return {name: moved(item) for name, item in value.items()}
            if not isinstance(value, Tensor):
                return value
            return value.to(device, memory_format=formats.get(value.dim(), torch.preserve_format))

        for name, tensor in self.model.to(device).named_parameters():
            # torchvision's keypoint loss fails on channels-last logits.
            if not (self.task == "detection" and name.startswith("roi_heads.keypoint")):
                tensor.data = moved(tensor.data)
        make = self.inputs
        self.inputs = lambda batch: moved(make(batch))

    def with_inputs(self, inputs: list[Any]) -> "Workload":
        return replace(self, inputs=lambda batch: inputs)

    def in_channels_last(self, device: str) -> "Workload":
        """A copy, converted as a user would convert it by hand."""
        converted = replace(self, model=copy.deepcopy(self.model))
        converted.place(device, channels_last=True)
        return converted


def load(name: str, size: int | None = None, training: bool = True) -> Workload:
    """`size` is the height and width of the images, if not the model's usual one. In training, inputs hold targets."""
    torch.manual_seed(0)
    before, colon, after = name.partition(":")
    if colon and before == "torchvision":
        return _from_torchvision(after, size, training)
    if colon and before == "timm":
        timm = _library(before)
        _require_known(before, after, timm.list_models())
        return Workload(name, _build(name, lambda: timm.create_model(after)), _images(size), batched=True)
    if name.endswith(".py") or Path(name).is_file():
        return _from_file(Path(name), None, size)
    before, _, after = name.rpartition(":")
    if before.endswith(".py"):
        return _from_file(Path(before), after, size)
    raise BenchError(f"{name!r} is not torchvision:NAME, timm:NAME, FILE.py or FILE.py:CLASS")


def _images(size: int | None, *frames: int) -> Callable[[int], list[Any]]:
    side = size or _IMAGE_SIZE
    return lambda batch: [torch.randn(batch, 3, *frames, side, side)]


def _library(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        raise BenchError(f"{library} is not installed: pip install {library}") from None


def _require_known(library: str, architecture: str, known: list[str]) -> None:
    if architecture.partition(".")[0] not in known:
        close = difflib.get_close_matches(architecture, known, 3)
        raise BenchError(f"{library} has no model {architecture!r}" + (f"; try {', '.join(close)}" if close else ""))


def _build(name: str, builder: Callable[[], nn.Module]) -> nn.Module:
    try:
        return builder()
    except (RuntimeError, ValueError) as error:
        raise BenchError(f"{name}: {error}") from None


def _from_torchvision(architecture: str, size: int | None, training: bool) -> Workload:
    models, name = _library("torchvision").models, f"torchvision:{architecture}"
    tasks = {model: "" for model in models.list_models(models)}
    for task in ("detection", "segmentation", "video"):
        tasks |= dict.fromkeys(models.list_models(getattr(models, task)), task)
    _require_known("torchvision", architecture, list(tasks))
    task = tasks.get(architecture, "")
    # Without this, the builders download the backbone's weights.
    options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    model = _build(name, lambda: models.get_model(architecture, **options))
    if task == "detection":
        inputs = _detector_inputs(name, model, size, training)
    elif task == "video":
        inputs = _images(size or models.get_model_weights(architecture).DEFAULT.transforms().crop_size[0], _FRAMES)
    else:
        inputs = _images(size or (_SEGMENTATION_SIZE if task else None))
    return Workload(name, model, inputs, batched=True, task=task)


def _detector_inputs(name: str, model: Any, size: int | None, training: bool) -> Callable[[int], list[Any]]:
    """A detector resizes its images, so this also tells it to keep their size."""
    transform, heads = model.transform, getattr(model, "roi_heads", None)
    side = size or transform.min_size[-1]
    if transform.fixed_size and side != transform.fixed_size[0]:
        raise BenchError(f"--size does not apply to {name}, which resizes every image to {transform.fixed_size[0]}")
    transform.min_size, transform.max_size = (side,), side

    def target() -> dict[str, Tensor]:
        corners, extents = torch.rand(_BOXES, 2) * side / 2, (1 + torch.rand(_BOXES, 2)) * side / 4
        found = {"boxes": torch.cat([corners, corners + extents], 1), "labels": torch.ones(_BOXES, dtype=torch.int64)}
        if heads and heads.has_mask():
            found["masks"] = torch.randint(2, (_BOXES, side, side), dtype=torch.uint8)
        if heads and heads.has_keypoint():
            points = corners[:, None] + torch.rand(_BOXES, _KEYPOINTS, 2) * extents[:, None]
            found["keypoints"] = torch.cat([points, torch.ones(_BOXES, _KEYPOINTS, 1)], 2)  # All are visible.
        return found

    return lambda batch: [torch.rand(batch, 3, side, side), *[[target() for _ in range(batch)]] * training]


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("benchmarked_model", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise BenchError(f"{path} is not a Python file" if path.exists() else f"{path} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, so that it can import its neighbours, and does not parse this command's flags.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with users_code(str(path)), mock.patch.object(sys, "argv", [str(path)]):
            spec.loader.exec_module(module)
    except SystemExit:
        raise BenchError(f"{path} exits when it is imported") from None
    return module


def _from_file(path: Path, chosen: str | None, size: int | None) -> Workload:
    """`chosen` names a class, or a function that returns a model."""
    module, attribute = _import(path), "Model" if chosen is None else chosen
    builder = getattr(module, attribute, None)
    if not callable(builder) or isinstance(builder, nn.Module):
        own = [value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, nn.Module)]
        names = [f"{path.name}:{value.__name__}" for value in own if value.__module__ == module.__name__]
        hint = f"; try {', '.join(names)}" if names else ""
        raise BenchError(f"{path} does not define a class or function {attribute!r}{hint}")
    with users_code(str(path)):
        arguments = module.get_init_inputs() if hasattr(module, "get_init_inputs") else None
    with users_code(f"{path}, which has no get_init_inputs," if arguments is None else str(path)):
        model = builder(*([] if arguments is None else arguments))
    try:
        check_model(model)
    except (TypeError, ValueError) as error:
        raise BenchError(f"{path}: {error}") from None
    name = f"{path.name}:{chosen}" if chosen else path.name
    if not hasattr(module, "get_inputs"):
        return Workload(name, model, _images(size), batched=True)
    with users_code(str(path)):
        inputs = list(module.get_inputs())
    return Workload(name, model, lambda batch: inputs, batched=False)
