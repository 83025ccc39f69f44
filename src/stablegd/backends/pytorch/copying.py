"""Copy and pickle a module so that the result runs on its own layers, and on no other's.

`copy.deepcopy` shares functions, so a copied `lambda h: self.block(h)` still calls the original's
block. Here a function that can reach a layer is rebuilt around the copies of what it captured.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from stablegd.backends.pytorch.references import ATOMS, globals_of, reachable
from stablegd.base.errors import InputError

# How far a captured value is searched for layers. Running the copy shows any that lie beyond.
_DEPTH, _BREADTH = 5, 1000


def private_copy(module: nn.Module) -> nn.Module:
    """Copy a user's module, without `torch.compile` or the history of tensors that it keeps."""
    try:
        with _WithoutHistory():
            copied = duplicate(module, {})
    except (RuntimeError, TypeError, copy.Error) as error:
        raise InputError(
            f"The module cannot be copied ({error}). Remove whatever copy.deepcopy refuses, such "
            "as an open file or a lock."
        ) from error
    ours, theirs = ([*each.parameters(), *each.buffers()] for each in (copied, module))
    if len(ours) != len(theirs) or set(map(id, ours)) & set(map(id, theirs)):
        raise InputError(
            "A copy of the module lacks or shares some of its tensors. Make its __deepcopy__ or "
            "__getstate__ copy every parameter and buffer."
        )
    parts = {id(part) for part in (*module.modules(), *theirs)}
    for kind in {type(layer) for layer in module.modules()}:
        if any(id(value) in parts for value in reachable([kind.forward], _DEPTH, _contents)):
            raise InputError(
                f"{kind.__name__}.forward reaches a part of the module through a global or "
                "enclosing variable, so a copy would run the original's. Reach it through self."
            )
    return copied


def duplicate(module: nn.Module, stand_ins: Mapping[int, Tensor]) -> nn.Module:
    """Return a deep copy, in which `stand_ins` take the places of the tensors with those ids."""
    copier = _Copier(stand_ins)
    copied: nn.Module = copier.copied(module)
    copier.keep(copied.modules())  # a __deepcopy__ may build layers that the memo does not list
    for weight in module.parameters():
        if (new := copier.memo.get(id(weight), weight)) is not weight and new.requires_grad:
            for hook in gradient_hooks(weight):
                new.register_hook(copier.copied(hook))
    copier.rebind_all()
    return copied


def gradient_hooks(weight: Tensor) -> list[Callable[..., Any]]:
    """Return what `weight.register_hook` was given, which PyTorch neither copies nor pickles."""
    return list((weight._backward_hooks or {}).values())


class PickledModule:
    """A wrapper that unpickles as its module. PyTorch refuses to pickle a parametrized one."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module
        if any(map(parametrize.is_parametrized, module.modules())):
            module = duplicate(module, {id(weight): weight for weight in module.parameters()})
        layers = [layer for layer in module.modules() if parametrize.is_parametrized(layer)]
        for layer in layers:
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            layer._load_state_dict_pre_hooks.clear()  # weight_norm's is a local function
        return _unpickled, (module, layers, [gradient_hooks(w) for w in module.parameters()])


def _unpickled(module: nn.Module, parametrized: list[Any], hooks: list[list[Any]]) -> nn.Module:
    for layer in parametrized:
        parametrize._inject_new_class(layer)
        for name in layer.parametrizations:
            parametrize._inject_property(layer, name)
    for weight, own in zip(module.parameters(), hooks, strict=True):
        for hook in own:
            weight.register_hook(hook)  # type: ignore[no-untyped-call]
    return module


class _WithoutHistory(TorchFunctionMode):
    """A mode in which deepcopy detaches a tensor that has a history, instead of refusing it.

    A pruned weight has one, and so does a kept output.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class _Copier:
    """A deep copy that also rebuilds each function that can reach a part of the module.

    deepcopy's memo lists every object that it made, and so every place that holds a function.
    Nothing that it made is copied again, so a function that `__setstate__` or `__deepcopy__` built
    around the copy stays bound to the copy.
    """

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        self.memo: dict[int, Any] = dict(stand_ins)
        self._functions: dict[int, FunctionType] = {}
        self._cells: dict[int, CellType] = {}

    def copied(self, value: Any) -> Any:
        return self._rebound(copy.deepcopy(_uncompiled(value), self.memo))

    def keep(self, made: Iterable[Any]) -> None:
        self.memo.update({id(value): value for value in made})

    def rebind_all(self) -> None:
        done = {id(self.memo)}  # under which deepcopy keeps the originals alive
        while waiting := self.memo.keys() - done:
            done |= waiting
            self.keep(made := [self.memo[key] for key in waiting if id(self.memo[key]) != key])
            for value in made:
                self._rebind_within(value)

    def _rebind_within(self, made: Any) -> None:
        if isinstance(made, dict | list):
            for key, value in list(made.items() if isinstance(made, dict) else enumerate(made)):
                if type(value) not in ATOMS and (new := self._rebound(value)) is not value:
                    made[key] = new
        elif isinstance(made, partial):
            state = *self._rebound((made.func, made.args)), made.keywords, vars(made)
            made.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(getattr(made, "__dict__", None), dict) and not isinstance(made, MethodType):
            if isinstance(made, nn.Module):
                vars(made).pop("_compiled_call_impl", None)
            self._rebind_within(vars(made))

    def _rebound(self, value: Any) -> Any:
        """Return what should stand in the copy where deepcopy has put `value`."""
        if (plain := _uncompiled(value)) is not value:
            return plain if isinstance(value, nn.Module) else self.copied(plain)
        if type(value) is tuple:
            return tuple(map(self._rebound, value))
        if isinstance(value, MethodType):
            return MethodType(self._rebound(value.__func__), value.__self__)
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self.memo:
            return getattr(self.memo[id(value.__self__)], value.__name__)
        if isinstance(value, FunctionType):
            if id(value) not in self._functions and self._holds_part(value):
                self._rebuild(value)
            return self._functions.get(id(value), value)
        return value

    def _holds_part(self, value: Any) -> bool:
        """Say whether it reaches an original that has a copy, or a layer that has none yet."""
        return any(
            self.memo[id(x)] is not x if id(x) in self.memo else isinstance(x, nn.Module)
            for x in reachable([value], _DEPTH, _contents)
        )

    def _rebuild(self, old: FunctionType) -> None:
        def own(value: Any) -> Any:
            return self.copied(value) if self._holds_part(value) else value

        cells = [cell for cell in old.__closure__ or () if self._holds_part(cell)]
        empty = [cell for cell in cells if id(cell) not in self._cells]
        self._cells |= {id(cell): CellType() for cell in empty}
        closure = tuple(self._cells.get(id(cell), cell) for cell in old.__closure__ or ())
        named = {name: x for name, x in globals_of(old).items() if self._holds_part(x)}
        scope = dict(old.__globals__) if named else old.__globals__
        new = FunctionType(old.__code__, scope, old.__name__, None, closure)
        self._functions[id(old)] = self._functions[id(new)] = new  # first, as it may call itself
        vars(new).update(vars(old))
        scope.update({name: self.copied(value) for name, value in named.items()})
        for cell in empty:
            self._cells[id(cell)].cell_contents = self.copied(cell.cell_contents)
        new.__defaults__ = tuple(map(own, old.__defaults__ or ())) or None
        new.__kwdefaults__ = {name: own(x) for name, x in (old.__kwdefaults__ or {}).items()}


def _uncompiled(value: Any) -> Any:
    if isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        return _uncompiled(value._modules["_orig_mod"])
    home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    if str(home).startswith("torch._dynamo"):
        return getattr(value, "_torchdynamo_orig_callable", value)
    return value


def _contents(value: Any) -> Iterable[Any]:
    """Return a container's entries, or the layers and tensors among an object's attributes."""
    if isinstance(value, dict | list | tuple) and len(value) <= _BREADTH:
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, type | ModuleType | Tensor | FunctionType | MethodType | partial):
        return ()
    return [x for x in getattr(value, "__dict__", {}).values() if isinstance(x, nn.Module | Tensor)]
