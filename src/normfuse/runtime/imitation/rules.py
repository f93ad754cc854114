"""The Python values, calls and operators that may be traced. Anything else is a graph break.

`tests/idioms.py` compares them with eager. Add a row there before you add a name here.
"""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import re
import types
import typing
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.runtime.switches import is_apart, is_skipped

IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, slice, range, type(...), type(NotImplemented), re.Pattern),
    *(types.CodeType, types.GenericAlias, types.UnionType, typing.TypeVar),
)
_CODE = (
    *(types.FunctionType, functools.partial, type(functools.cache(len)), property, staticmethod, classmethod),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, operator.attrgetter, operator.itemgetter),
)
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, set, frozenset, types.MappingProxyType)
_LOOPS = (zip, enumerate, reversed, map, filter)
_HOLDERS = (types.SimpleNamespace, types.CellType, weakref.ref, contextvars.ContextVar, contextvars.Token)
_PLAIN = {*IMMUTABLE, *_CODE, *_C_METHODS, *_CONTAINERS, *_HOLDERS, types.ClassMethodDescriptorType, object, super}
_READERS = {"__getitem__", "__missing__", "__contains__", "__iter__", "__len__", "keys", "values", "items"}
_TORCH_STATE = (torch.Generator, torch.Stream, torch.Event)

_BUILTINS = {
    *("abs", "all", "any", "callable", "chr", "delattr", "divmod", "format", "getattr", "hasattr", "isinstance"),
    *("issubclass", "iter", "len", "max", "min", "next", "ord", "pow", "repr", "round", "setattr", "sorted", "sum"),
    "vars",
}
_PURE_MODULES = {"math", "_operator", "_functools", "_abc", "itertools"}
STATELESS_MODULES = {"abc", "collections", "collections.abc", "dataclasses", "enum", "functools", "inspect", "typing"}
_TORCH_QUERIES = {
    *("is_grad_enabled", "is_autocast_enabled", "get_autocast_dtype", "get_default_dtype", "is_scripting"),
    *("is_tracing", "_is_tracing", "_get_tracing_state", "is_fx_tracing", "is_in_onnx_export", "is_exporting"),
    *("is_compiling", "is_dynamo_compiling", "is_available", "is_initialized", "get_rank", "get_world_size"),
    *("is_tensor", "is_floating_point", "promote_types", "finfo", "iinfo", "_log_api_usage_once", "_assert"),
    *("is_autocast_available", "_is_autocast_available", "has_torch_function", "has_torch_function_unary"),
    *("has_torch_function_variadic", "sym_int", "sym_float", "sym_max", "sym_min", "broadcast_shapes", "Size"),
    "are_deterministic_algorithms_enabled",
}
"""Of PyTorch's functions that neither take nor return a tensor, those whose answers are checked or fixed."""
LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}
COMPILER_QUERIES = {"is_compiling", "is_dynamo_compiling"}
FAST_PATHS: dict[str, dict[str, bool | None]] = {
    "torch.nn.modules.activation": {"_is_make_fx_tracing": False},
    "torch.nn.modules.transformer": {
        "is_compiling": False,
        "_nested_tensor_from_mask_left_aligned": True,
        "_nested_tensor_from_mask": None,
    },
}
"""In inference, PyTorch's attention and encoder have fast paths with other results at padded positions, and leave them
when they see a compiler. These are the answers that their modules get, by function. None is a graph break.

Whether a mask is left-aligned matters only if the encoder goes on to make a nested tensor, so the break can wait.
"""
CONTEXTS = (
    *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.autocast),
    *(contextlib.nullcontext, torch.profiler.record_function),
)
"""A graph undoes the modes among these if it raises, and none swallows an exception."""

_TENSOR_FACTS = re.compile(
    r"shape|dtype|device|layout|ndim|m?[TH]|real|imag|data|requires_grad|itemsize|__\w+|is_(?!leaf).*"
)
TENSOR_STATE = {
    *(name for name in dir(Tensor) if hasattr(getattr(Tensor, name), "__set__") and not _TENSOR_FACTS.fullmatch(name)),
    *("backward", "data_ptr", "numpy", "register_hook", "retain_grad", "storage", "storage_offset", "untyped_storage"),
}
"""What Dynamo reads from its example of a tensor, or does to that example alone."""
REFLECTION = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__", "__name__", "__qualname__"}
SEARCHES = {"add", "count", "discard", "fromkeys", "get", "index", "pop", "remove", "setdefault"}
"""Containers' methods that compare their argument with what they hold."""
BLIND_TO_ORDER = {len, sorted, set, frozenset, isinstance, type, min, max, any, all, bool}

_CHECKS_VALUES = re.compile(
    r"linalg_(?!.*norm|cross|vecdot)|cholesky|inverse|svd|assert|check|multinomial|bincount|one_hot|repeat_interleave"
)
_CHECKS_VALUES_ON_CPU = re.compile(r"binary_cross_entropy$|bernoulli|normal_?$|poisson")
_NEVER_RAISE = (
    *(getattr(operator, name) for name in ("add", "iadd", "sub", "isub", "mul", "imul")),
    torch.scalar_tensor,
)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def is_left_out(value: Any, region: Any) -> bool:
    """Of the graphs of the module `region`."""
    return issubclass(type(value), torch.nn.Module) and is_apart(value) and (value is not region or is_skipped(value))


def is_blind_to_subclasses(kind: Any) -> bool:
    """Whether `isinstance(tensor, kind)` is the same for a tensor of any subclass."""
    return kind is Tensor or kind is torch.nn.Parameter or getattr(kind, "__module__", None) in ("builtins", "numpy")


def is_imitated(value: Any) -> bool:
    """For an object that exists before the call."""
    if issubclass(type(value), torch.nn.Module) and vars(value).get("_forward_hooks_always_called"):
        return False  # It has a hook that runs when `forward` raises.
    if type(value) in _BOUND:
        return package(getattr(value, "__module__", None)) == "torch" or is_imitated(value.__self__)
    return issubclass(type(value), (type, types.ModuleType, enum.Enum)) or _has_imitated_instances(type(value))


def _has_imitated_instances(kind: type) -> bool:
    """Dynamo traces a class's Python methods, under these same rules. It cannot see what a C class keeps."""
    if kind in _PLAIN or issubclass(kind, Tensor):
        return True
    if package(kind.__module__) == "torch":
        return not issubclass(kind, _TORCH_STATE)
    base = next(base for base in kind.__mro__ if _is_written_in_c(base))
    own = {name for part in kind.__mro__[: kind.__mro__.index(base)] for name in vars(part)}
    # A model's output is often a dict and a dataclass at once, whose methods only add the fields' names and numbers.
    has_rules = base in _CONTAINERS and not own.isdisjoint(_READERS) and not dataclasses.is_dataclass(kind)
    return base in (*_CONTAINERS, object, types.SimpleNamespace, str) and not has_rules and "__del__" not in own


def _is_written_in_c(kind: type) -> bool:
    slots = (value for value in vars(kind).values() if isinstance(value, _C_METHODS))
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) or kind in {s.__objclass__ for s in slots}


def is_imitated_call(function: Any, first: type | None) -> bool:
    """Python functions are traced, and so are held to these rules line by line. `first` is an argument's type."""
    if function is id:
        return first is not None and issubclass(first, (type, types.FunctionType, torch.nn.Module))
    if isinstance(function, type):
        if function in (*_LOOPS, type) or issubclass(function, BaseException | enum.Enum):
            return True
        is_plain = type(function).__call__ is type.__call__
        return function.__module__ == "itertools" or (is_plain and _has_imitated_instances(function))
    if type(function) is types.BuiltinFunctionType and isinstance(function.__self__, types.ModuleType):
        module = function.__self__.__name__
        return function.__name__ in _BUILTINS if module == "builtins" else package(module) in (*_PURE_MODULES, "torch")
    return is_imitated(function)


def is_imitated_query(function: Any) -> bool:
    """For a function of PyTorch's that takes no tensor and returns none. It may read or set state of the process."""
    module = getattr(function, "__module__", None)
    return package(module) not in ("torch", "") or getattr(function, "__name__", None) in _TORCH_QUERIES


def is_imitated_write(kind: type) -> bool:
    """To an object of this type that exists before the call."""
    return kind in (list, dict, set) or not issubclass(kind, (type, *_CONTAINERS))


def works_on_sizes(target: Any, arguments: list[Any]) -> bool:
    """Whether an operator only reads a tensor's size, or computes with numbers."""
    is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math", "builtins")
    return target in ("size", "numel") or (is_arithmetic and not any(isinstance(v, Tensor) for v in arguments))


def raises_for_values(target: Any, arguments: list[Any], numbers_vary: bool) -> bool:
    """Whether an operator that works on its examples may raise on real data. A GPU reports a bad index only later.

    With `numbers_vary`, a symbolic number may be the model's own, such as a counter, and not a tensor's size.
    """
    if target in _DIVISIONS and isinstance(arguments[-1], torch.SymInt | torch.SymFloat):
        return not isinstance(arguments[0], Tensor) and not statically_known_true(arguments[-1] > 0)
    if (
        numbers_vary
        and target not in _NEVER_RAISE
        and any(isinstance(v, torch.SymInt | torch.SymFloat) for v in arguments)
    ):
        return True
    tensors, name = [v for v in arguments if isinstance(v, Tensor)], getattr(target, "__name__", str(target))
    divides_integers = (
        target in _DIVISIONS and isinstance(arguments[-1], Tensor) and not tensors[-1].is_floating_point()
    )
    if tensors and tensors[-1].is_cpu and (divides_integers or _CHECKS_VALUES_ON_CPU.search(name)):
        return True
    has_indices = any(t.is_cpu and t.dim() and t.dtype in (torch.int32, torch.int64) for t in tensors)
    is_custom = bool(re.match(r"torch\._ops\.(?!aten)", str(getattr(target, "__module__", ""))))
    return has_indices or is_custom or bool(_CHECKS_VALUES.search(name))
