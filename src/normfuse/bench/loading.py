"""Finds the model that a NAME on the command line stands for."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normfuse.bench import BenchError, users_code
from normfuse.graph.capture.install import check_model

_FILE_INTERFACE = ("Model", "get_inputs", "get_init_inputs")


@dataclass
class Workload:
    name: str
    model: nn.Module
    inputs: Callable[[int], list[Any]]
    """Makes the arguments for a batch size. A file's model has its own, and ignores this one."""
    batched: bool

    @property
    def without_normfuse(self) -> str:
        return f"without normfuse, {self.name}"

    def place(self, device: str, channels_last: bool) -> None:
        def moved(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            last = channels_last and value.dim() == 4
            return value.to(device, memory_format=torch.channels_last if last else torch.preserve_format)

        for tensor in self.model.to(device).parameters():
            tensor.data = moved(tensor.data)
        make = self.inputs
        self.inputs = lambda batch: list(map(moved, make(batch)))


def load(name: str, size: int) -> Workload:
    """`size` is the height and width of the images for a library's model."""
    torch.manual_seed(0)
    library, colon, architecture = name.partition(":")
    if colon and library in ("torchvision", "timm"):
        model = _from_library(library, architecture)
        return Workload(name, model, lambda batch: [torch.randn(batch, 3, size, size)], batched=True)
    if name.endswith(".py") or Path(name).is_file():
        return _from_file(Path(name))
    raise BenchError(f"{name!r} is not torchvision:NAME, timm:NAME or a Python file")


def _from_library(library: str, architecture: str) -> nn.Module:
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise BenchError(f"{library} is not installed: pip install {library}") from None
    known = module.list_models() if library == "timm" else module.models.list_models(module.models)
    if architecture.partition(".")[0] not in known:
        close = difflib.get_close_matches(architecture, known, 3)
        raise BenchError(f"{library} has no model {architecture!r}" + (f"; try {', '.join(close)}" if close else ""))
    try:
        return module.create_model(architecture) if library == "timm" else module.models.get_model(architecture)
    except RuntimeError as error:
        raise BenchError(f"{library}:{architecture}: {error}") from None


def _from_file(path: Path) -> Workload:
    spec = importlib.util.spec_from_file_location("benchmarked_model", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise BenchError(f"{path} is not a Python file" if path.exists() else f"{path} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, so that it can import its neighbours.
    with users_code(str(path)):
        spec.loader.exec_module(module)
        if missing := [name for name in _FILE_INTERFACE if not hasattr(module, name)]:
            raise BenchError(f"{path} does not define {', '.join(missing)}")
        model, inputs = module.Model(*module.get_init_inputs()), list(module.get_inputs())
    try:
        check_model(model)
    except (TypeError, ValueError) as error:
        raise BenchError(f"{path}: {error}") from None
    return Workload(path.name, model, lambda batch: inputs, batched=False)
