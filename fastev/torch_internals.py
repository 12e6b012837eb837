"""Every private name of torch that fastev uses, every patch of torch, and what versions differ in.

Each name is a string here, beside what happens if torch lacks it. Nothing raises in a user's
forward pass for want of one, and a value that cannot be right is left out with a warning.
`test_torch_internals.py` hides each name in turn, and finds any that is used elsewhere.

Importing this file works on any torch 2, and does not import the compiler, which takes seconds.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

OLDEST = (2, 4)

_ABSENT: Any = object()
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unsupported(RuntimeError):
    """This torch, or this use of it, does not let fastev do something. The message says what."""


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def require_version(feature: str) -> None:
    if version() < OLDEST:
        raise Unsupported(
            f"{feature} needs torch {OLDEST[0]}.{OLDEST[1]} or later, and this is "
            f"{torch.__version__}; the writer's own methods work without it"
        )


@functools.cache
def _find(path: str) -> Any:
    """What "module:attribute" stands for, or None."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _lacking(*paths: str, of: object = None, attributes: Iterable[str] = ()) -> str:
    """A clause that names what is missing of these, or "" if nothing is."""
    names = [path.replace(":", ".") for path in paths if _find(path) is None]
    names += [f"{type(of).__name__}.{name}" for name in attributes if not hasattr(of, name)]
    if not names:
        return ""
    return f"torch {torch.__version__} lacks {', '.join(names)}; try a newer fastev"


def callers(thread: int | None = None) -> Iterator[FrameType]:
    """A thread's frames, by default this one's, from the inside out."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def first_arguments(code: CodeType, thread: int | None = None) -> Iterator[Any]:
    """The first variable of each running call of this code, from the inside out."""
    name = code.co_varnames[0]
    return (frame.f_locals.get(name) for frame in callers(thread) if frame.f_code is code)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a frame keeps the copy of them that is read, and so keeps them alive."""
    own = frame.f_locals
    found = dict(own)
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) <= 3:  # Otherwise the program holds its `locals()`.
        own.clear()
    return found


# Autocast and dispatch modes

_NO_AUTOCAST = "torch._C:_DisableAutocast"
_NO_MODES = "torch.utils._python_dispatch:_disable_current_modes"
_MODES = "torch.utils._python_dispatch:_get_current_dispatch_mode_stack"
_POP_MODE = "torch.utils._python_dispatch:_pop_mode"
_PUSH_MODE = "torch.utils._python_dispatch:_push_mode"
_no_autocast, _no_modes = _find(_NO_AUTOCAST), _find(_NO_MODES)
_pop_mode, _push_mode = _find(_POP_MODE), _find(_PUSH_MODE)
_modes: Callable[[], list[Any]] = (_pop_mode and _push_mode and _find(_MODES)) or list
_any_modes = _find("torch._C:_len_torch_dispatch_stack") or _modes  # Only quicker.


def without_autocast() -> Any:
    """A block whose operations keep their dtypes. Missing: the slower, public switch is used.

    It takes effect when it is made, so no variable may hold it: a traceback would keep it alive.
    """
    return (_no_autocast or _without_public_autocast)()


@contextlib.contextmanager
def _without_public_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            known = torch.amp.is_autocast_available(device_type)
            if known and torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def without_modes() -> AbstractContextManager[object]:
    """A block that no dispatch mode sees, so that its tensors are real. Missing: modes see it."""
    block: AbstractContextManager[object] = (_no_modes or contextlib.nullcontext)()
    return block


def unobserved(work: Callable[..., _Result], *args: Any) -> _Result:
    """Call `work` without the user's dispatch modes. torch's own make fake and traced tensors.

    Selective checkpointing is such a mode, and expects the same operations when it recomputes. This
    is no context manager, since Ctrl-C can come as `__exit__` is called.

    Missing: the modes stay, and `why_no_module_hooks` keeps fastev out of the forward pass.
    """
    if not (_any_modes() and (modes := _modes())):
        return work(*args)
    try:
        for _ in itertools.takewhile(lambda mode: not _is_torchs_own(mode), reversed(modes)):
            _pop_mode()
        result = work(*args)
        _restore(modes)
    except BaseException:
        _restore(modes)
        raise
    return result


def _restore(modes: list[Any]) -> None:
    for mode in modes[len(_modes()) :]:
        _push_mode(mode)


def _is_torchs_own(mode: Any) -> bool:
    """Either sign is enough. torch 2.4 has only the first."""
    return hasattr(mode, "_mode_key") or bool(getattr(mode, "is_infra_mode", bool)())


_no_autograd = _find("torch._C:_AutoDispatchBelowAutograd")


def without_autograd() -> Any:
    """As `without_autocast`, for a block that records no graph. Missing: the public switch."""
    return (_no_autograd or torch.no_grad)()


_foreach_norm = _find("torch:_foreach_norm")


def norms_of(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    """In one operation, for dense tensors of one device and dtype. Missing: in one for each."""
    if _foreach_norm:
        return list(_foreach_norm(tensors, order, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def changes_of(tensor: torch.Tensor) -> int | None:
    """It rises when the tensor is changed in place. Missing: None, so a tensor is read again."""
    try:
        return getattr(tensor, "_version", None)
    except RuntimeError:  # It was made in inference mode.
        return None


# Modules


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Missing: a child with two names in one parent is known only by the first."""
    found = getattr(module, "_modules", None)
    return dict(module.named_children()) if found is None else found


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Missing: the slower, public method is used."""
    found = getattr(module, "_parameters", None)
    if isinstance(found, dict):  # TorchScript's is not.
        return found
    return dict(module.named_parameters("", False, False))


parameter_table = operator.attrgetter("_parameters")
"""The same with no call in Python. Missing: it raises `AttributeError`."""


_companions: list[Any] = []


def companions(module: nn.Module) -> list[Any]:
    """A list that lives as long as the module, and that its copies and pickles lack.

    A patch, as in `HiddenHooks`. Missing: one list for all modules, which keeps them alive.
    """
    table = getattr(module, "_load_state_dict_post_hooks", None)
    if not isinstance(table, collections.OrderedDict):
        return _companions
    vars(table).setdefault(
        "__reduce_ex__", functools.partial(_without, weakref.proxy(table), set())
    )
    found: list[Any] = vars(table).setdefault("fastev's watchers", [])
    return found


COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module")
"""What wrappers call the module inside them. Missing: tags include torch's new name for it."""


# What a hook on a module must know. Missing: no hooks, so no activations, and one warning.

_BACKWARD_ID = "torch._C:_current_graph_task_id"
_FORWARD_AD_ON = "torch._C:_is_fwd_grad_enabled"
_TREE_MAP = "torch.utils._pytree:tree_map"
BEFORE, AFTER = "_forward_pre_hooks", "_forward_hooks"
WITH_KWARGS, ALWAYS = "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"
AFTER_WITH_KWARGS = "_forward_hooks_with_kwargs"
_backward_id, _forward_ad_on = _find(_BACKWARD_ID), _find(_FORWARD_AD_ON)
_transformed = _find("torch._C:_are_functorch_transforms_active") or bool  # Missing: it warns.
_jit_tracing = _find("torch._C:_is_tracing") or _find("torch.jit:is_tracing")


@functools.cache
def why_no_module_hooks() -> str:
    """Empty if hooks are safe. Otherwise the other functions of this section must not be called."""
    needed = _BACKWARD_ID, _FORWARD_AD_ON, _MODES, _POP_MODE, _PUSH_MODE
    tables = BEFORE, AFTER, WITH_KWARGS, AFTER_WITH_KWARGS, ALWAYS
    return _lacking(*needed, of=nn.Module(), attributes=tables)


def why_no_capture() -> str:
    return why_no_module_hooks() or _lacking(_TREE_MAP)


def recomputing() -> bool:
    """Whether a forward pass is being repeated inside backward, as checkpointing does."""
    return bool(_backward_id() != -1)


def in_transform() -> bool:
    """Whether this is inside one of `torch.func`'s, whose tensors have no values of their own."""
    return bool(_transformed())


def in_autograd_function() -> bool:
    """Such a function, unlike `no_grad`, also turns forward-mode differentiation off."""
    return not (_forward_ad_on() or torch.is_inference_mode_enabled())


def map_registered(change: Callable[[Any], Any], value: Any) -> Any:
    """Change the contents of a container that a library has taught torch to open."""
    return _find(_TREE_MAP)(lambda part: part if part is value else change(part), value)


def while_tracing(function: _Function) -> _Function:
    """The compiler calls this function as it traces, and keeps only its result.

    It is what `torch.compiler.assume_constant_result` does, without importing the compiler.
    Missing: the function is traced too.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def eager_only(hook: Callable[..., None], traced: Callable[[], None]) -> Callable[..., None]:
    """A hook that is left out of all traces. `traced` is called if `torch.compile` meets it."""

    @while_tracing
    def notice() -> None:
        if not _exporting():
            traced()

    def run(*args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            notice()
        elif not (_jit_tracing() or _exporting()):
            unobserved(hook, *args)

    return run


def joining_call(module: nn.Module, args: Any, kwargs: Any, attach: Callable[[], None]) -> None:
    """From a hook before a module's call, `attach` more, and call them: torch has made its list."""
    hooks = getattr(module, BEFORE)
    earlier = set(hooks)
    attach()
    for key in [key for key in hooks if key not in earlier]:
        if hook := hooks.get(key):
            hook(module, args, *[kwargs] * (key in getattr(module, WITH_KWARGS)))


def _called_by_export() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.export" for frame in callers())


# The public function came in 2.7, where it does not yet cover a strict export.
_exporting = (version() >= (2, 8) and _find("torch.compiler:is_exporting")) or _called_by_export


class HiddenHooks:
    """A patch of modules' tables of hooks, so that copies, pickles and traces leave these out.

    Both `pickle` and `copy` look for `__reduce_ex__` on the instance. So while one of these hooks
    is in a table, which is an `OrderedDict`, the table describes itself without it. Its `values`
    does the same for `torch.jit.script`, which would compile them. A call goes by `items`.

    The compiler guards on the hooks that it traces, so that like blocks could no longer share their
    code, and never looks for hooks that come later. So these can be taken out while it traces.
    """

    def __init__(self) -> None:
        self.places: list[tuple[dict[int, Any], int]] = []

    def add(self, module: nn.Module, hook: Callable[..., None], where: str, *flags: str) -> None:
        """Each place is noted before it is filled, so `remove` works after Ctrl-C at any point."""
        key = RemovableHandle(collections.OrderedDict()).id
        for name in (*flags, where):
            table = getattr(module, name)
            self.places.append((table, key))
            reducer = functools.partial(_without, weakref.proxy(table), set())
            vars(table).setdefault("__reduce_ex__", reducer).args[1].add(key)
            vars(table)["values"] = functools.partial(_others, *vars(table)["__reduce_ex__"].args)
            table[key] = hook if name is where else True

    def remove(self) -> None:
        while self.places:
            table, key = self.places[-1]
            table.pop(key, None)
            if reducer := vars(table).get("__reduce_ex__"):
                reducer.args[1].discard(key)
                if not reducer.args[1]:
                    vars(table).pop("values", None)
                    del vars(table)["__reduce_ex__"]
            self.places.pop()

    def evade_compiler(self) -> None:
        """Be absent whenever `torch.compile` traces. This imports the compiler.

        Missing: the hooks are traced, which adds nothing to the graph but may compile it again.
        """
        handler = _find("torch._dynamo.callback:callback_handler")
        config = _find("torch:_dynamo.config") if handler else None
        registered = getattr(handler, "start_callbacks", None)
        on_start = getattr(handler, "register_start_callback", None)
        on_end = getattr(handler, "register_end_callback", None)
        if registered is None or not (on_start and on_end):
            return
        if getattr(config, "skip_nnmodule_hook_guards", False):
            _evading.add(self)
            if _take_out not in registered:  # A reset forgets it.
                on_start(_take_out)
                on_end(_put_back)


_evading: weakref.WeakSet[HiddenHooks] = weakref.WeakSet()
_taken_out: list[tuple[dict[int, Any], int, Any]] = []


def _without(table: Any, hidden: set[int], protocol: int) -> tuple[Any, ...]:
    others = [item for item in table.items() if item[0] not in hidden]
    return collections.OrderedDict, (), None, None, iter(others)


def _others(table: dict[int, Any], hidden: set[int]) -> list[Any]:
    return [hook for key, hook in table.items() if key not in hidden]


def _take_out(*_: object) -> None:
    for hooks in _evading:
        present = [(table, key) for table, key in hooks.places if key in table]
        _taken_out.extend((table, key, table.pop(key)) for table, key in present)


def _put_back(*_: object) -> None:
    for table, key, value in _taken_out:
        table[key] = value
    _taken_out.clear()


# The compiler

_SET_STANCE = "torch.compiler:set_stance"  # Since 2.6.
_SWAP_STANCE, _STANCE = "torch._dynamo.eval_frame:_set_stance", "torch._dynamo.eval_frame:_stance"


def compiler_loaded() -> bool:
    """If not, nothing is compiled, and the seconds that importing it takes can be saved."""
    return "torch._dynamo" in sys.modules


def why_not_eager() -> str:
    """Empty if `hold_eager` works. Otherwise nothing is seen inside compiled code."""
    if version() < (2, 6):
        return f"that needs torch 2.6 or later, and this is {torch.__version__}"
    return _lacking(_SET_STANCE, _SWAP_STANCE, _STANCE)


def hold_eager(saved: list[Any]) -> None:
    """Have compiled code run eagerly, in the whole process, if torch can do that.

    The stance that it replaces is first put in `saved`, which torch's own context manager, if it is
    interrupted, would lose. This and `restore_stance` may be repeated.
    """
    if not why_not_eager():
        if not saved:
            module, _, name = _STANCE.partition(":")
            saved.append(getattr(sys.modules[module], name))
        _find(_SET_STANCE)("force_eager")


def restore_stance(saved: list[Any]) -> None:
    if saved:
        _find(_SWAP_STANCE)(saved[0])
        saved.clear()


@contextlib.contextmanager
def force_eager() -> Iterator[None]:
    """A block in which `hold_eager` holds."""
    saved: list[Any] = []
    try:
        hold_eager(saved)
        yield
    finally:
        restore_stance(saved)


def any_compiled(modules: Iterable[nn.Module]) -> bool:
    """Whether one of the modules, or its `forward`, has been given to `torch.compile`.

    Missing: that shows when a hook is traced, or else as a logged step without activations.
    """
    return compiler_loaded() and any(
        COMPILED_CHILD in children(module)
        or getattr(module, _IN_PLACE, None) is not None
        or _is_compiled(vars(module).get("forward") or forward_of(type(module)))
        for module in modules
    )


def forward_of(kind: type) -> Any:
    """As it is written. That of a TorchScript module cannot be had by `getattr`."""
    return next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))


def _is_compiled(function: object) -> bool:
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


def called_through_compile() -> bool:
    """Whether this thread is inside something that would run compiled but for `hold_eager`.

    Missing: as for `any_compiled`.
    """
    wrapper = "compile_wrapper" if version() >= (2, 8) else "_fn"
    return any(
        frame.f_code.co_name == wrapper
        and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        for frame in callers()
    )


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, at a fraction of its cost where nothing is being compiled.

    Missing: the full cost. So too before 2.8, where each call of the getter drops a reference to
    its result, and the interpreter aborts once None has no more.
    """
    disabled: Callable[..., Any] = torch.compiler.disable(function)
    compiler = _find("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
    if compiler is None or version() < (2, 8):
        return disabled
    compiling = torch.compiler.is_dynamo_compiling

    def run(*args: Any) -> Any:
        return disabled(*args) if compiling() or compiler() else function(*args)

    return run


# Backward, loss scaling and clipping


class Patch:
    """Wrappers of an object's functions, which are in place for as long as anything listens."""

    def __init__(self, owner: Any, wraps: dict[str, Any], forget: Callable[[], object] = bool):
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._owner, self._wraps, self._forget = owner, wraps, forget
        self._wrappers: dict[str, Any] = {}

    def listen(self, listener: object) -> None:
        self.listeners.add(listener)
        if isinstance(self._owner, str):
            self._owner = _find(self._owner)
        for name, wrap in self._wraps.items():
            function, ours = getattr(self._owner, name, None), self._wrappers.get(name)
            if function and (not ours or ours.__wrapped__ is function):  # The latter after Ctrl-C.
                self._wrappers[name] = functools.wraps(function)(wrap(function))
                setattr(self._owner, name, self._wrappers[name])

    def tell(self, method: str, *args: Any) -> list[Any]:
        """What the listeners return, if anything. One may add others, which are told too."""
        results: dict[Any, Any] = {}
        while new := [one for one in self.listeners if one not in results]:
            results.update((one, getattr(one, method)(*args)) for one in new)
        return list(filter(None, results.values()))

    def stop(self, listener: object) -> None:
        self.listeners.discard(listener)
        if not (self.listeners or isinstance(self._owner, str)):
            self._forget()
            for name, wrapper in list(self._wrappers.items()):
                if getattr(self._owner, name) is wrapper:  # Ours stays if it is wrapped.
                    setattr(self._owner, name, wrapper.__wrapped__)
                    del self._wrappers[name]


def _call_each(calls: list[Any], *args: Any) -> None:
    for call in calls:
        call(*args)


_IN_PLACE = "_compiled_call_impl"


def _heard_compiled(
    call: Callable[..., Any], module: nn.Module | None = None
) -> Callable[..., Any]:
    """Around a call of a compiled module, or with none of a wrapper, and outside its graph."""
    heard, ended = untraced(compiled_calls.tell), untraced(_call_each)

    def compiled_call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or why_no_module_hooks():
            return call(*args, **kwargs)
        inner = children(args[0]).get(COMPILED_CHILD) if module is None else module
        afterwards = heard("compiled_called", inner, args[module is None :], kwargs)
        result = call(*args, **kwargs)
        ended(afterwards, result)
        return result

    return compiled_call


def hear_compiled_calls(module: nn.Module) -> None:
    """If it is compiled in place. The wrapper stays, and does nothing without listeners."""
    if (call := vars(module).get(_IN_PLACE)) and getattr(call, "__module__", "") != __name__:
        vars(module)[_IN_PLACE] = _heard_compiled(call, module)


def _heard_compiling(method: Callable[..., None]) -> Callable[..., None]:
    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        hear_compiled_calls(self)

    return compile


compiled_calls = Patch("torch._dynamo.eval_frame:OptimizedModule", {"__call__": _heard_compiled})
"""Its listeners have `compiled_called`, whose result is called with the output. Missing: nothing
is seen of a compiled model's passes."""
compiling = Patch(nn.Module, {"compile": _heard_compiling})


def _heard_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def before(arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
        if len(arguments) != 5 or (_backward_id and recomputing()) or in_transform():
            return []
        roots, grads, _, _, inputs = arguments
        adds = options.get("accumulate_grad", False)
        return backward.tell("backward_called", roots, grads, inputs, adds)

    heard, ended = untraced(before), untraced(_call_each)

    def run_backward(*arguments: Any, **options: Any) -> Any:
        afterwards = heard(arguments, options)
        result = function(*arguments, **options)
        ended(afterwards)
        return result

    return run_backward


_RUN_BACKWARD = "_engine_run_backward"
backward = Patch(torch.autograd, {_RUN_BACKWARD: _heard_backward})
"""Its listeners have `backward_called`, whose result is called afterwards. Missing: no loss is
logged, and the norm before clipping is taken at torch's own clipping or at the step."""


def why_no_backward() -> str:
    return _lacking(":".join([torch.autograd.__name__, _RUN_BACKWARD]))


class ScalerListener(Protocol):
    def scaler_called(self, scaler: Any, optimizer: Any) -> Callable[[], None] | None:
        """Called before `step` and `unscale_`. What it returns is called after `step`."""


_unscaled: set[int] = set()  # The optimizers that have had `unscale_` since their last step.
_stepping: set[int] = set()  # Those that are inside `GradScaler.step`.


def any_unscaled() -> bool:
    return bool(_unscaled)


def _heard_step(method: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled():
            return method(self, optimizer, *args, **kwargs)
        afterwards = [listener.scaler_called(self, optimizer) for listener in scaling.listeners]
        try:
            _stepping.add(id(optimizer))
            result = method(self, optimizer, *args, **kwargs)
        finally:
            _stepping.discard(id(optimizer))
            _unscaled.discard(id(optimizer))
        for call in filter(None, afterwards):
            call()
        return result

    return step


def _heard_unscale(method: Callable[..., Any]) -> Callable[..., Any]:
    def unscale_(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_enabled():
            _unscaled.add(id(optimizer))
            for listener in scaling.listeners:
                listener.scaler_called(self, optimizer)
        return method(self, optimizer, *args, **kwargs)

    return unscale_


scaling = Patch(
    torch.amp.GradScaler, {"step": _heard_step, "unscale_": _heard_unscale}, _unscaled.clear
)
"""Its listeners are each a `ScalerListener`."""

# Each of torch's clipping functions looks this up in its module, however it was itself imported.
_GROUP = "_group_tensors_by_device_and_dtype"


def _heard_grouping(function: Callable[..., Any]) -> Callable[..., Any]:
    def tell(grads: Any) -> None:
        for listener in list(clipping.listeners):
            listener.about_to_clip(grads)

    hook = eager_only(tell, lambda: None)

    def group(lists: Any, *args: Any, **kwargs: Any) -> Any:
        hook(lists[0])
        return function(lists, *args, **kwargs)

    return group


clipping = Patch(nn.utils.clip_grad, {_GROUP: _heard_grouping})
"""Its listeners have `about_to_clip(grads)`. Missing: the norms are taken as backward ends."""


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """Missing: the public method is used, which waits for the device."""
    scale: torch.Tensor | None = getattr(scaler, "_scale", _ABSENT)
    return torch.tensor(scaler.get_scale()) if scale is _ABSENT else scale


def gradient_scale(optimizer: Any) -> torch.Tensor | None:
    """What the gradients are still multiplied by, as an optimizer that unscales them steps.

    Missing: `Unsupported`. Either sign of such an optimizer is enough.
    """
    scale: torch.Tensor | None = getattr(optimizer, "grad_scale", _ABSENT)
    if scale is not _ABSENT:
        return scale
    if id(optimizer) in _stepping - _unscaled and (
        getattr(optimizer, "_step_supports_amp_scaling", False) or optimizer.defaults.get("fused")
    ):
        raise Unsupported(
            f"watch leaves out the gradients, since {type(optimizer).__name__} unscales them by "
            "itself and does not show by how much; call scaler.unscale_(optimizer) before the step"
        )
    return None


# The autograd graph. Missing: no activation functions and no attention, and one warning.

_NEXT_NUMBER, _NUMBER = "torch.autograd:_get_sequence_nr", "_sequence_nr"
_SAVED, _RAW_SAVED = "_saved_", "_raw_saved_"
_UNPACK = "torch._C._autograd:SavedTensor.unpack_hook"
next_node_number: Callable[[], int] = _find(_NEXT_NUMBER)
node_number: Callable[[Any], int] = operator.methodcaller(_NUMBER)
"""Nodes are numbered in the order in which a thread makes them."""


@functools.cache
def why_no_nodes() -> str:
    with without_modes(), torch.inference_mode(False), torch.enable_grad():
        node = torch.zeros((), device="cpu", requires_grad=True).relu().grad_fn
    saved = [f"{prefix}result" for prefix in (_SAVED, _RAW_SAVED)]
    return _lacking(_NEXT_NUMBER, of=node, attributes=[_NUMBER, *saved])


def saved_by(node: Any, name: str) -> Any:
    """What a node has saved for backward, or None if reading it could change training.

    Unpacking a tensor under checkpointing runs the forward code again. Older torches do not show
    which are packed, so there none is read once any has been.
    """
    if (raw := getattr(node, _RAW_SAVED + name, None)) is not None and (
        raw.unpack_hook if _find(_UNPACK) else _has_packed
    ):
        return None
    try:
        return getattr(node, _SAVED + name, None)
    except RuntimeError:  # It has been changed in place, or freed.
        return None


_has_packed: list[bool] = []


def _heard_packing(method: Callable[..., Any]) -> Callable[..., Any]:
    def enter(self: Any) -> Any:
        _has_packed[:] = [True]
        return method(self)

    return enter


packing = Patch(
    torch.autograd.graph.saved_tensors_hooks,
    {} if _find(_UNPACK) else {"__enter__": _heard_packing},
    _has_packed.clear,
)


# Many ranks


def group_store(group: Any) -> Any:
    """The key-value store of a process group. Missing: None, so each rank watches alone."""
    find = _find("torch.distributed.distributed_c10d:_get_process_group_store")
    return find(group) if find else None


def dtensor_module() -> Any:
    """Where `DTensor` and its placements are. They became public in 2.5."""
    name = "torch.distributed.tensor" if version() >= (2, 5) else "torch.distributed._tensor"
    return importlib.import_module(name)


# The graph of a model. Missing: no graph, and a warning.

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_BY_IDENTITY = "torch.utils.weak:WeakIdKeyDictionary"
_VIEWED, _BUFFERS = "_base", "_buffers"


def why_no_graph(model: nn.Module) -> str:
    reason = _lacking(_DISPATCH_MODE, _BY_IDENTITY, of=torch.empty(0), attributes=[_VIEWED])
    return reason or _lacking(of=model, attributes=[_BUFFERS])


def intercepting_kernels(call: Callable[..., Any]) -> AbstractContextManager[object]:
    """A block in which each kernel is run by `call(kernel, args, kwargs)`."""

    class Mode(_find(_DISPATCH_MODE)):  # type: ignore[misc]
        def __torch_dispatch__(
            self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return call(func, args, kwargs or {})

    return Mode()


@contextlib.contextmanager
def suspending(mode: object) -> Iterator[None]:
    """A block without this mode, if it is the innermost. Missing: the mode stays."""
    modes = _modes()
    try:
        if modes and modes[-1] is mode:
            _pop_mode()
        yield
    finally:
        _restore(modes)


def weak_tensor_dict() -> Any:
    """A mapping that compares tensors by identity, and keeps none alive."""
    return _find(_BY_IDENTITY)()


def viewed(tensor: torch.Tensor) -> Any:
    """What the tensor is a view of, or None."""
    return getattr(tensor, _VIEWED)


def buffer_table(module: nn.Module) -> Any:
    """The module's own buffers, those that are None included. Changing it changes the module.

    Missing: a copy, from the public method.
    """
    found = getattr(module, _BUFFERS, None)
    return dict(module.named_buffers(recurse=False)) if found is None else found
