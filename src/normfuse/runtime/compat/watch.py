"""Follows Dynamo through a frame, and breaks the graph wherever `runtime/imitation` does not vouch for it."""

import abc
import contextlib
import functools
import logging
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import exc, polyfills, symbolic_convert, utils
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import GlobalSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TorchInGraphFunctionVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch.nn.modules.lazy import LazyModuleMixin

from normfuse.runtime.compat.fx import CALLER
from normfuse.runtime.compat.tensors import tree_leaves
from normfuse.runtime.imitation import rules
from normfuse.runtime.imitation.assumptions import Assumptions, Check
from normfuse.runtime.imitation.handlers import Handling, handling, is_in_set_up
from normfuse.runtime.imitation.objects import Objects, spelled_types
from normfuse.runtime.python import first_line

_SCRIPTED_ISINSTANCE = getattr(torch.jit, "isinstance", object())
"""Dynamo does not trace it. For a plain class it is the builtin."""
_ARGUMENT = re.compile(r"L\['(kw)?args'\](\[[^]]*\])?$")
_STATE = re.compile(r"\._(parameters|buffers)\[")
_WITH = {"SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"}
_ITERATING = {"GET_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "GET_YIELD_FROM_ITER"}
_IDENTIFYING = {"IS_OP", "CONTAINS_OP", "COMPARE_OP", "BINARY_SUBSCR", "SET_ADD", "MAP_ADD", "BUILD_SET", "SET_UPDATE"}
_CONTEXTS = {"GradModeVariable", "AutocastModeVariable", "NullContextVariable", "ProfilerRecordFunctionContextVariable"}
"""Dynamo's stand-ins for `rules.CONTEXTS`."""
_HOOK_OPTIONS = {"_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"}
"""A module's call reads them only if it has a hook."""
_GETTERS = (Mapping.get.__code__, polyfills.mapping_get.__code__)
_SEQUENCE_LOOP = Sequence.__iter__.__code__
"""It only catches the IndexError that ends it, and Dynamo checks the length of any list behind that."""


def _needs_no_guards(is_stdlib: Callable[[Any], bool], module: Any) -> bool:
    """Dynamo checks none of the standard library's globals, not even the `environ` that `os.getenv` reads."""
    return is_stdlib(module) and module.__name__ in rules.STATELESS_MODULES


def _guard_tensor(add: Callable[..., None], builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo's own guard would ask a nested tensor for its strides, which ends the process."""
    if not _STATE.search(guard.name):
        builder.get_guard_manager(guard).add_lambda_guard(_has_strides, [f"not {guard.name}.is_nested"], None)
    add(builder, guard, *args, **kwargs)


def _has_strides(value: Any) -> bool:
    return not (isinstance(value, torch.Tensor) and value.is_nested and value.layout == torch.strided)


def _refuse(what: str) -> NoReturn:
    exc.unimplemented(gb_type=what, context="", explanation="normfuse traces only what behaves as in eager.", hints=[])
    raise AssertionError


def _is_users(frame: Any) -> bool:
    return rules.package(frame.f_globals.get("__name__")) not in ("torch", "normfuse", "inspect")


def _value(variable: Any) -> Any:
    """The function or object that it stands for, if it has one."""
    fields = {"_fn": getattr(type(variable.realize()), "_fn", None), **vars(variable.realize())}
    return next(fields[name] for name in ("wrapper_obj", "original_fn", "fn", "value", "_fn") if name in fields)


def _type(variable: Any) -> Any:
    try:
        return variable.python_type()
    except NotImplementedError:
        return None


def _method_name(method: Any) -> str | None:
    fields = vars(method.realize())
    return fields.get("name") or fields.get("method_name") or getattr(fields.get("descriptor"), "__name__", None)


def _handling(frame: Any) -> Handling:
    """What this frame would do with an exception from its current instruction."""
    starts, entry = [block.target for block in frame.block_stack], frame.current_instruction.exn_tab_entry
    while entry is not None and entry.target not in starts[len(frame.block_stack) :]:
        starts.append(entry.target)
        entry = entry.target.exn_tab_entry
    return max((handling(start, frame.instructions, frame.indexof) for start in starts), default=Handling.NONE)


class Watch:
    """Each hook takes the method that it wraps, and then that method's arguments."""

    def __init__(self, region: Any, carried: frozenset[str] | None, admits_compiler: bool) -> None:
        """With `admits_compiler`, a model that asks is told that it is being compiled."""
        self.was_asked = False
        self.latest_break: tuple[str, Any] | None = None
        """Its message and its stack."""
        self._region, self.admits_compiler = weakref.ref(region), admits_compiler
        self._carried = carried
        self._output: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        hooks: tuple[tuple[Any, str, Any], ...] = (
            (InstructionTranslatorBase, "step", self._step),
            (InstructionTranslatorBase, "call_function", self._call),
            (InstructionTranslatorBase, "exception_handler", self._exception),
            (WrapperUserFunctionVariable, "call_function", self._call_wrapped),
            (VariableBuilder, "_wrap", self._read),
            (SideEffects, "check_allowed_side_effect", self._write),
            (exc.Unsupported, "__init__", self._break),
            (GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", self._guard_hooks),
            (GuardBuilder, "TENSOR_MATCH", _guard_tensor),
            (symbolic_convert, "is_stdlib", _needs_no_guards),
            *[(PyCodegen, "__call__", self._hand_over)] * (self._carried is not None),
        )
        with contextlib.ExitStack() as stack:
            for owner, name, hook in hooks:
                stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
            stack.enter_context(mock.patch.object(utils, "run_node", _around(utils.run_node, self._operator)))
            yield

    def _break(self, initialize: Callable[..., None], error: Any, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        self.latest_break = first_line(error), error.real_stack
        frames = filter(_is_users, _frames(self._output and self._output.current_tx))
        error.sets_up = any(is_in_set_up(one.current_instruction, one.instructions, one.indexof) for one in frames)

    def _guard_hooks(self, add: Callable[..., None], builder: Any, guard: Any) -> None:
        """The guards on the hooks themselves cover their options, which would take a tenth of all guards' time."""
        name = guard.name.rpartition(".")[2]
        if name not in _HOOK_OPTIONS or name in self._assumed.names:
            add(builder, guard)

    def _hand_over(self, emit: Callable[..., None], codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        """A value leaves the frame, or is stored. An argument may be the stand-in for a tensor of a subclass."""
        source = value.source if issubclass(type(value), VariableTracker) else None
        if source is not None and _ARGUMENT.match(source.name) and _type(value) not in rules.IMMUTABLE:
            _refuse("an argument that is returned or kept, beside a tensor of a subclass")
        emit(codegen, value, *args, **kwargs)

    def _follow(self, output: Any) -> None:
        """Dynamo may start a frame again, with a new graph."""
        if output is self._output:
            return
        self._output, self._assumed, self._effects, self._operators, self._proving = output, Assumptions(), 0, 0, 0
        self._objects, self._numbers_vary, self._effects_before_get = Objects(), False, 0
        self._cached: dict[int, Any] = {}
        self._iterated: list[Any] = []
        install_guard(GlobalStateSource().make_guard(_guard(self._assumed, self._objects)))

    def _step(self, step: Callable[..., Any], frame: Any) -> Any:
        self._follow(frame.output)
        if frame.instruction_pointer is not None:
            self._before(frame, frame.instructions[frame.instruction_pointer])
        return step(frame)

    def _before(self, frame: Any, instruction: Any) -> None:
        operation, name, is_users = instruction.opname, instruction.argval, _is_users(frame)
        if frame.instruction_pointer == 0:
            self._assumed.names.update(frame.f_code.co_names)
            if frame.f_code in _GETTERS:
                self._effects_before_get = self._effects
            function = _value(frame.funcvar) if frame.parent else None
            self._assumed.functions.update([function] if is_users and type(function) is types.FunctionType else [])
        if operation in _WITH:
            context = frame.stack[-1].realize()
            if type(context).__name__ not in _CONTEXTS and _type(context) not in rules.CONTEXTS:
                _refuse("a context manager other than autocast and the gradient modes")
        elif operation == "MATCH_CLASS" and self._carried is not None and frame.stack[-3].is_tensor():
            _refuse("the type of a tensor of a subclass")
        elif operation in _IDENTIFYING:
            self._identify(frame.stack[-(instruction.arg if operation == "BUILD_SET" else 2) :], operation == "IS_OP")
        elif not is_users:
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                self._subclass_attribute(frame.stack[-1], name)
        elif operation == "IMPORT_NAME":
            self._assumed.calls += [(sys.modules.get, (name,), {}, sys.modules[name])] if name in sys.modules else []
        elif operation == "YIELD_VALUE" and _handling(frame) and frame.f_code is not _SEQUENCE_LOOP:
            _refuse("a generator that yields inside `try`")
        elif operation == "LOAD_GLOBAL" and name not in frame.f_globals:
            self._assumed.builtins[id(frame.f_globals), name] = frame.f_globals
        elif operation in _ITERATING:
            self._iterate(frame.stack[-1])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            self._attribute(frame.stack[-1], name)

    def _subclass_attribute(self, owner: Any, name: str) -> None:
        if self._carried is not None and name in self._carried and owner.is_tensor():
            _refuse(f"{name} of a tensor of a subclass")

    def _attribute(self, owner: Any, name: str) -> None:
        self._subclass_attribute(owner, name)
        if name in rules.TENSOR_STATE and owner.is_tensor():
            _refuse(f"a tensor's {name}")
        if name in rules.REFLECTION and owner.source is not None:
            self._objects.reflect(owner.source.name, _value(owner), name)

    def _identify(self, variables: list[Any], is_only_identity: bool = False) -> None:
        """They, or what they hold, may be told apart by their identity."""
        for variable in variables:
            if variable.is_realized() and isinstance(variable.realize(), ConstantVariable):
                return
        for variable in variables:
            held = () if is_only_identity else vars(variable.realize()).get("items", ())
            parts = [variable, *(vars(item).get("vt", item) for item in held)]
            self._objects.identified.update(part.source.name for part in parts if part.source is not None)

    def _iterate(self, variable: Any) -> None:
        self._iterated.append(vars(variable.realize()).get("dv_dict", variable.realize()))
        if not self._proving and _type(variable) in (set, frozenset) and len(variable.items) > 1:
            _refuse("the order of a set")

    def _read(self, wrap: Callable[..., Any], builder: Any, value: Any) -> Any:
        self._follow(builder.tx.output)
        kind, source = type(value), builder.source.name
        owner = value.__self__ if kind is types.MethodType else value
        if rules.is_left_out(owner, self._region()):
            _refuse(f"a {type(owner).__name__} that is skipped, or has options of its own")
        if issubclass(type(owner), LazyModuleMixin) and owner.has_uninitialized_params():
            _refuse("a lazy module")  # Dynamo would initialize it at once, before earlier operators draw their numbers.
        if not rules.is_imitated(value):
            _refuse(f"an object of type {kind.__qualname__}")
        self._assumed.classes.update([owner, type(owner)] if issubclass(type(owner), type) else [type(owner)])
        if reason := self._objects.read(source, value, _is_users(builder.tx.output.current_tx)):
            _refuse(reason)
        variable = wrap(builder, value)
        self._numbers_vary |= kind in (int, float) and issubclass(type(variable), SymNodeVariable)
        return variable

    def _write(self, check: Callable[..., Any], effects: Any, item: Any) -> Any:
        if isinstance(item.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            self._effects += 1
            if self._carried is not None and item.is_tensor():
                _refuse("an attribute that is set on a tensor, which may be of a subclass")
            if _type(item) is dict and any(item is one for one in self._iterated):
                _refuse("a write to a dict that is iterated over")  # Python raises if its size changes meanwhile.
            if reason := self._objects.write(_type(item), _value(item)):
                _refuse(reason)
            if not rules.is_imitated_write(_type(item) or object):
                _refuse("a write to a class, or to a container with methods of its own")
        return check(effects, item)

    def _call(self, call: Callable[..., Any], frame: Any, callee: Any, args: Any, kwargs: Any) -> None:
        function, given = _value(callee), [*args, *kwargs.values()]
        if function is _SCRIPTED_ISINSTANCE and len(args) == 2 and _value(args[1]) is torch.Tensor:
            return self._call(call, frame, VariableTracker.build(frame, isinstance), args, kwargs)
        name, is_torchs = getattr(function, "__name__", ""), isinstance(callee.realize(), TorchInGraphFunctionVariable)
        if (function is getattr or function is hasattr) and args[1:] and args[1].is_python_constant():
            self._assumed.names.add(attribute := args[1].as_python_constant())
            if _is_users(frame):
                self._attribute(args[0], attribute)
                if type(module := _value(args[0])) is types.ModuleType:
                    self._assumed.calls.append((hasattr, (module, attribute), {}, hasattr(module, attribute)))
        owner = vars(callee.realize()).get("obj")
        if any(function is kind for kind in (set, frozenset, dict)) or (
            owner is not None and _method_name(callee) in rules.SEARCHES
        ):
            self._identify([*args[:1], *[owner] * (owner is not None)])
        if (answer := self._for_fast_path(frame, name)) is not None:
            return frame.push(ConstantVariable.create(answer))
        if not _is_users(frame):
            return call(frame, callee, args, kwargs)
        if self._logs_nothing(callee, args, kwargs):
            return frame.push(ConstantVariable.create(None))
        if function is set and (names := _looped_over(frame, args, kwargs)) is not None:
            return frame.push(VariableTracker.build(frame, tuple(set(names))))
        if self._carried is not None and _may_see_a_subclass(function, args, given):
            _refuse("the type of a tensor of a subclass")
        if not rules.is_imitated_call(function, _type(args[0]) if function is id and args else None):
            _refuse(f"a call of {name}")
        if function is id:  # Dynamo 2.11 checks only a function's code.
            if args[0].source is None:
                _refuse("the id of a new object")
            self._objects.checks.append(f"id({args[0].source.name}) == {id(_value(args[0]))}")
        if function is vars and args:
            self._attribute(args[0], "__dict__")
        if (function is isinstance or function is issubclass) and len(args) == 2:
            self._ask_classes(_type(args[0]) if function is isinstance else _value(args[0]), args[1])
        if (function is min or function is max) and {int, float} <= set(map(_type, args)) and self._numbers_vary:
            _refuse(f"the {name} of an integer and a float that vary")
        if function is torch._assert and args[0].is_tensor():
            _refuse("an assertion on a tensor")
        if function is torch.set_grad_enabled and not _starts_with(frame):
            _refuse("a gradient mode that is set outside a `with`")
        if is_torchs and name in rules.COMPILER_QUERIES and not self.admits_compiler:
            self.was_asked = True
            return frame.push(ConstantVariable.create(False))
        if owner is not None and _type(owner) in (set, frozenset):
            given = [owner] * (_method_name(callee) == "pop")
        if not (is_torchs or hasattr(function, "__code__") or any(function is one for one in rules.BLIND_TO_ORDER)):
            for argument in given:
                self._iterate(argument)
        operators = self._operators
        call(frame, callee, args, kwargs)
        uses_tensors = self._operators > operators or any(value.is_tensor() for value in given if is_torchs)
        if is_torchs and not uses_tensors and not rules.is_imitated_query(function):
            _refuse(f"a call of torch's {name}")

    def _for_fast_path(self, frame: Any, name: str) -> bool | None:
        """Eager's answer, if one of PyTorch's modules calls this function to choose its path."""
        answers = rules.FAST_PATHS.get(frame.f_globals.get("__name__"), {})
        if answers and name == "_has_torch_function":
            if self._carried is not None:
                _refuse("attention in inference, on a tensor that may be of a subclass")
            return frame.symbolic_torch_function_state.in_torch_function_mode() or None  # Dynamo 2.11 overlooks a mode.
        if name in answers and (answers[name] is None or frame.parent is None):  # Its own frame would resume.
            _refuse("PyTorch's transformer encoder may make a nested tensor")
        return answers.get(name)

    def _logs_nothing(self, callee: Any, args: Any, kwargs: Any) -> bool:
        """Whether it is a logger's method whose level is off, or that logs each message only once."""
        owner, name = vars(callee.realize()).get("obj"), _method_name(callee)
        if owner is None or name is None or not isinstance(logger := _value(owner), logging.Logger):
            return False
        if owner.source is None or name in vars(logger):
            return False
        method, level, source = getattr(logger, name), rules.LOG_LEVELS.get(name), owner.source.name
        self._objects.checks.append(f"id({source}) == {id(logger)} and {name!r} not in {source}.__dict__")
        self._assumed.classes.add(type(logger))
        if level and getattr(method, "__func__", None) is vars(logging.Logger)[name] and not logger.isEnabledFor(level):
            self._assumed.calls.append((logger.isEnabledFor, (level,), {}, False))
            return True
        never_forgets = hasattr(method, "cache_info") and method.cache_info().maxsize is None
        if kwargs or not (never_forgets and all(value.is_python_constant() for value in args)):
            return False
        self._assumed.calls.append((method, values := tuple(value.as_python_constant() for value in args), {}, None))
        return method(*values) is None

    def _ask_classes(self, kind: Any, classes: Any) -> None:
        """An abstract class may change its answer."""
        for asked in map(_value, vars(classes.realize()).get("items", [classes])):
            if isinstance(asked, abc.ABCMeta) and isinstance(kind, type):
                if getattr(asked, "_is_protocol", False):
                    _refuse("a test against a protocol")
                self._assumed.calls.append((issubclass, (kind, asked), {}, issubclass(kind, asked)))

    def _call_wrapped(self, call: Callable[..., Any], wrapper: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo would skip a cache. So its trace only shows that there are no effects, and the result is real."""
        function = wrapper.wrapper_obj
        if not hasattr(function, "cache_info") or rules.package(function.__module__) == "torch":
            return call(wrapper, frame, args, kwargs)
        before, given = (self._effects, self._operators), [*wrapper.self_args(), *args, *kwargs.values()]
        self._proving += 1
        try:
            traced = call(wrapper, frame, args, kwargs)
        finally:
            self._proving -= 1
        if (self._effects, self._operators) != before:
            _refuse("a cached function that has effects, or makes tensors")
        values = list(map(self._as_key, given))
        if ... in values:  # A size that varies.
            return traced
        positional = len(values) - len(kwargs)
        arguments = tuple(values[:positional]), dict(zip(kwargs, values[positional:], strict=True))
        result = function(*arguments[0], **arguments[1])
        self._assumed.calls.append((function, *arguments, result))
        self._cached[id(result)] = result
        return VariableTracker.build(frame, result, GlobalSource(frame.output.install_global_by_id("__cached", result)))

    def _as_key(self, variable: Any) -> Any:
        """An argument of a cached function, or an ellipsis for symbolic numbers."""
        if id(value := _value(variable)) in self._cached and value is not None:
            return value
        if variable.is_python_constant() and not isinstance(value, torch.nn.Module):
            return variable.as_python_constant()
        if _type(variable) not in (int, float, tuple, torch.Size):
            _refuse("a cached function of an object")
        return ...

    def _exception(self, handle: Callable[..., Any], frame: Any, error: Exception) -> Any:
        """Dynamo may not check that its cause, such as a missing key, still holds."""
        ends_loop = isinstance(error, exc.ObservedUserStopIteration)
        ends_loop |= frame.f_code is _SEQUENCE_LOOP and isinstance(
            error, exc.ObservedIndexError | exc.ObservedGeneratorExit
        )
        is_caught = _is_users(frame) and _handling(frame) and not ends_loop
        if is_caught and not (isinstance(error, exc.ObservedKeyError) and self._guards_missing_key(frame)):
            _refuse("an exception that is caught")
        return handle(frame, error)

    def _guards_missing_key(self, frame: Any) -> bool:
        """`Mapping.get`, as of `os.environ`, catches its own lookup's error. Each call then repeats that lookup."""
        getter = next((one for one in _frames(frame) if one.f_code in _GETTERS), None)
        if getter is None or self._effects != self._effects_before_get:
            return False
        mapping, key = (getter.symbolic_locals[name] for name in getter.f_code.co_varnames[:2])
        name = key.as_python_constant() if key.is_python_constant() else None
        if mapping.source is None or type(name) is not str or _type(mapping).get is not Mapping.get:
            return False
        self._objects.checks.append(f"{mapping.source.name}.get({name!r}, ...) is ...")
        return _value(mapping).get(name, ...) is ...

    def _operator(self, run: Callable[..., Any], output: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        """A graph has no handlers, and Python's effects follow it. So if it raises, neither takes place."""
        around = max(map(_handling, filter(_is_users, _frames(output.current_tx))), default=Handling.NONE)
        arguments = tree_leaves((args, kwargs))
        node.meta[CALLER] = next(filter(None, map(_module_id, _frames(output.current_tx))), None)
        may_raise = rules.raises_for_values(node.target, arguments, self._numbers_vary)
        if may_raise and (around or self._effects) and not self.admits_compiler:
            _refuse("an operator that can raise, after Python's effects or inside `try`")
        if may_raise or not rules.works_on_sizes(node.target, arguments):
            self._operators += 1
            if around is Handling.CATCHES:
                _refuse("an operator inside `try` with an `except`")
        return run(output, node, args, kwargs, module)


def _may_see_a_subclass(function: Any, args: Any, given: list[Any]) -> bool:
    if (function is type or function is isinstance) and args[0].is_tensor():
        asked = [_value(one) for kinds in args[1:] for one in vars(kinds.realize()).get("items", [kinds])]
        return not (asked and all(map(rules.is_blind_to_subclasses, asked)))
    passed = [] if function is isinstance or function is issubclass else map(_value, given)
    return any(value is one for value in passed for one in (type, isinstance, getattr, hasattr, vars))


def _frames(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = frame.parent


def _module_id(frame: Any) -> int | None:
    """Of the module whose method this frame runs."""
    variable = frame.symbolic_locals.get("self")
    module = _value(variable) if variable is not None and variable.is_realized() else frame.f_locals.get("self")
    return id(module) if issubclass(type(module), torch.nn.Module) else None


def _looped_over(frame: Any, args: Any, kwargs: Any) -> list[str] | None:
    """The strings of `for name in set(names)`. In one process, equal lists of them give sets of one order."""
    is_loop = frame.instructions[frame.instruction_pointer].opname == "GET_ITER"
    if not is_loop or kwargs or len(args) != 1 or _type(args[0]) not in (list, tuple):
        return None
    items = vars(args[0].realize()).get("items")
    if items is None or not all(_type(item) is str and item.is_python_constant() for item in items):
        return None
    return [item.realize().as_python_constant() for item in items]


def _starts_with(frame: Any) -> bool:
    return any(one.opname in _WITH for one in frame.instructions[frame.instruction_pointer :][:2])


def _around(method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda *args, **kwargs: hook(method, *args, **kwargs))


def _guard(assumed: Assumptions, objects: Objects) -> Callable[..., None]:
    """What Dynamo calls once the frame is traced, to add these checks to its own."""

    def eagers_python(builder: Any, guard: Any) -> None:
        checks, names = ["classes_and_code_are_as_traced()", *objects.expressions()], dict(_get_closure_vars())
        names.update(classes_and_code_are_as_traced=Check(assumed), spelled_types=spelled_types)
        builder.add_python_lambda_leaf_guard_to_root(checks, ["a class, a function or a container has changed"], names)

    return eagers_python
