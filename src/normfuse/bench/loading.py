"""Finds the model that a NAME on the command line stands for, and makes its inputs."""

import ast
import contextlib
import copy
import difflib
import importlib
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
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


class Request(NamedTuple):
    """What the command line says of a model beside its name."""

    size: int | None = None
    """The height and width of the images, if not the model's usual one."""
    training: bool = True
    """In training, a detector's inputs hold targets."""
    arguments: Sequence[str] = ()
    """For its constructor: each a VALUE or NAME=VALUE."""
    inputs: Sequence[tuple[tuple[int, ...], torch.dtype]] = ()

    def constructor_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        pairs = [text.partition("=") for text in self.arguments]
        named = {name: _literal(value) for name, equals, value in pairs if equals and name.isidentifier()}
        return [_literal("".join(pair)) for pair in pairs if not (pair[1] and pair[0].isidentifier())], named


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def load(name: str, request: Request) -> Workload:
    torch.manual_seed(0)
    workload = _find(name, request)
    if not request.inputs:
        return workload
    tensors = _build("--input", lambda: list(itertools.starmap(_random, request.inputs)))
    return replace(workload.with_inputs(tensors), batched=False)


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(2, shape).to(dtype)


def _find(name: str, request: Request) -> Workload:
    (before, colon, after), (args, kwargs) = name.partition(":"), request.constructor_arguments()
    if colon and before == "torchvision":
        return _from_torchvision(after, request)
    if colon and before == "timm":
        timm = _library(before)
        _require_known(before, after, timm.list_models())
        model = _build(name, lambda: timm.create_model(after, *args, **kwargs))
        return Workload(name, model, _images(request.size), batched=True)
    if name.endswith(".py") or Path(name).is_file():
        return _from_module(_import_file(Path(name)), name, None, request)
    before, _, after = name.rpartition(":")
    if before.endswith(".py"):
        return _from_module(_import_file(Path(before)), before, after, request)
    if all(map(str.isidentifier, before.split("."))):
        return _from_module(_import(before, before, Path.cwd()), before, after, request)
    raise BenchError(f"{name!r} is not torchvision:NAME, timm:NAME, FILE.py, FILE.py:CLASS or PACKAGE.MODULE:CLASS")


def _images(size: int | None, *frames: int) -> Callable[[int], list[Any]]:
    side = size or _IMAGE_SIZE
    return lambda batch: _build("--batch and --size", lambda: [torch.randn(batch, 3, *frames, side, side)])


def _library(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        raise BenchError(f"{library} is not installed: pip install {library}") from None


def _require_known(library: str, architecture: str, known: list[str]) -> None:
    if architecture.partition(".")[0] not in known:
        close = difflib.get_close_matches(architecture, known, 3)
        raise BenchError(f"{library} has no model {architecture!r}" + (f"; try {', '.join(close)}" if close else ""))


def _build(name: str, builder: Callable[[], Any]) -> Any:
    try:
        return builder()
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise BenchError(f"{name}: {type(error).__name__}: {error}") from None


def _from_torchvision(architecture: str, request: Request) -> Workload:
    size, (args, kwargs) = request.size, request.constructor_arguments()
    models, name = _library("torchvision").models, f"torchvision:{architecture}"
    tasks = {model: "" for model in models.list_models(models)}
    for task in ("detection", "segmentation", "video"):
        tasks |= dict.fromkeys(models.list_models(getattr(models, task)), task)
    _require_known("torchvision", architecture, list(tasks))
    task = tasks.get(architecture, "")
    # Without this, the builders download the backbone's weights.
    options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    model = _build(name, lambda: models.get_model(architecture, *args, **options | kwargs))
    if task == "detection":
        inputs = _detector_inputs(name, model, size, request.training)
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


def _import_file(path: Path) -> ModuleType:
    """As a module of its package, so that relative imports work. A folder with no `__init__.py` counts as one."""
    if not path.is_file() or path.suffix != ".py":
        raise BenchError(f"{path} is not a Python file" if path.exists() else f"{path} does not exist")
    file = path.resolve()
    root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    sys.path.append(str(file.parent))  # As for a script, it can import its neighbours.
    if root != file.parent:
        return _import(".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), path, root)
    package = ModuleType(f"_folder_{len(sys.modules)}")
    package.__path__, sys.modules[package.__name__] = [str(root)], package
    spec: Any = importlib.util.spec_from_file_location(f"{package.__name__}.{file.stem.replace('.', '_')}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _importing(path, root):
        spec.loader.exec_module(module)
    return module


def _import(name: str, shown: Any, root: Path) -> ModuleType:
    with _importing(shown, root):
        return importlib.import_module(name)


@contextlib.contextmanager
def _importing(shown: Any, root: Path) -> Iterator[None]:
    sys.path.insert(0, str(root))
    try:
        with users_code(str(shown)), mock.patch.object(sys, "argv", [str(shown)]):  # It must not parse our flags.
            yield
    except SystemExit:
        raise BenchError(f"{shown} exits when it is imported") from None


def _from_module(module: Any, source: str, chosen: str | None, request: Request) -> Workload:
    """`chosen` names a class, or a function that returns a model."""
    attribute, short = "Model" if chosen is None else chosen, Path(source).name
    builder = getattr(module, attribute, None)
    if not callable(builder) or isinstance(builder, nn.Module):
        own = [value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, nn.Module)]
        names = [f"{short}:{value.__name__}" for value in own if value.__module__ == module.__name__]
        hint = f"; try {', '.join(names)}" if names else ""
        raise BenchError(f"{source} does not define a class or function {attribute!r}{hint}")
    (args, kwargs), has_defaults = request.constructor_arguments(), hasattr(module, "get_init_inputs")
    with users_code(source if has_defaults or request.arguments else f"{source}, with no --arg or get_init_inputs,"):
        model = builder(*(module.get_init_inputs() if has_defaults and not args else args), **kwargs)
    try:
        check_model(model)
    except (TypeError, ValueError) as error:
        raise BenchError(f"{source}: {error}") from None
    name = f"{short}:{chosen}" if chosen else short
    if request.inputs or not hasattr(module, "get_inputs"):
        return Workload(name, model, _images(request.size), batched=True)
    with users_code(source):
        inputs = list(module.get_inputs())
    return Workload(name, model, lambda batch: inputs, batched=False)
