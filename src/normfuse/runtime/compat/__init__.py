"""Everything that normfuse uses of PyTorch and Triton beyond their documented interfaces."""

import functools
from typing import Any

import torch

missing: list[str] = []
"""The private names that this PyTorch lacks."""


def find(path: str, fallback: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return fallback
