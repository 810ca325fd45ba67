"""Puts a wrapper around a method of an object, a class or a module, and takes it off again.

An object's method is replaced on its class where that is possible, by a function that looks the
object up and lets others' calls pass. That works with `__slots__` and for `__call__`, and leaves
nothing in the object for `copy` or `pickle` to find.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
#: Makes the wrapper from a function, and the number of its arguments that are `self` or `cls`.
Wrap = Callable[[Function, int], Function]

_ABSENT = object()
#: For a class and a method's name: what to call for each observed object, by its `id`.
_by_object: dict[tuple[type, str], dict[int | None, Function]] = {}


def wrapped(target: object, name: str, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    """Inside the block, calls of `target.name` go through the wrapper that `wrap` makes."""
    if not isinstance(name, str):
        raise TypeError(
            f'observe takes a method\'s name, as in observe(disk, "read"), not {name!r}'
        )
    if not callable(getattr(target, name, None)):
        raise ValueError(f"{target!r} has no method {name!r} to observe")
    declared = inspect.getattr_static(target, name, None)
    if isinstance(target, type):
        return _replaced(target, name, _for_class(declared, wrap))
    has_own = name in getattr(target, "__dict__", ())
    if not has_own and isinstance(declared, types.FunctionType):
        return _for_one_object(target, name, declared, wrap)
    bound = getattr(target, name)
    return _replaced(target, name, _like(bound, wrap(bound, 0)))


def _for_class(declared: Any, wrap: Wrap) -> object:
    function = getattr(declared, "__func__", declared)
    if isinstance(declared, classmethod):
        return classmethod(_like(function, wrap(function, 1)))
    if isinstance(declared, staticmethod) or not hasattr(declared, "__get__"):
        return staticmethod(_like(function, wrap(function, 0)))
    if isinstance(declared, types.FunctionType):
        return _like(declared, wrap(declared, 1))

    def bind_and_call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return declared.__get__(self, type(self))(*args, **kwargs)

    return wrap(bind_and_call, 1)


@contextlib.contextmanager
def _for_one_object(target: object, name: str, declared: Function, wrap: Wrap) -> Iterator[None]:
    """A class's observed objects share one replacement, so a thousand cost no more than one."""
    cls = type(target)
    with contextlib.ExitStack() as undo:
        if (cls, name) not in _by_object:
            # The entry None is for the objects that nobody observes.
            by_id = _by_object[cls, name] = {None: declared}
            undo.callback(_by_object.pop, (cls, name))

            def dispatch(self: object, /, *args: Any, **kwargs: Any) -> Any:
                return by_id.get(id(self), declared)(self, *args, **kwargs)

            undo.enter_context(_replaced(cls, name, _like(declared, dispatch)))
        wrappers = _by_object[cls, name]
        before = wrappers.get(id(target), wrappers[None])
        wrappers[id(target)] = wrap(before, 1)
        if before is wrappers[None]:
            undo.callback(wrappers.pop, id(target))
        else:
            undo.callback(wrappers.__setitem__, id(target), before)
        yield


def _like(original: Function, wrapper: Function) -> Function:
    """Frameworks ask `inspect` whether to await a method, so that must not change."""

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(*args, **kwargs)

    return functools.wraps(original)(awaiting if inspect.iscoroutinefunction(original) else wrapper)


@contextlib.contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    has_dict = hasattr(owner, "__dict__")
    before = vars(owner).get(name, _ABSENT) if has_dict else getattr(owner, name)
    try:
        setattr(owner, name, replacement)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"{name!r} of {owner!r} cannot be replaced ({error}): observe the Python code that "
            "calls it, or put `with bandwidth.transfer(nbytes):` around the call"
        ) from None
    try:
        yield
    finally:
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)
