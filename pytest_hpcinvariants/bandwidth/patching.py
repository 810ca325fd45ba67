"""Puts a wrapper around a method of an object, a class or a module, and takes it off again.

An object's method is replaced on its class where that is possible, with a wrapper that lets other
objects' calls pass. That works with `__slots__` and for `__call__`, and leaves nothing in the
object for `copy` or `pickle` to find.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
#: Makes the wrapper from the function, the number of leading arguments that are `self` or `cls`,
#: and the one object whose calls count, if not all do.
Wrap = Callable[[Function, int, object], Function]

_ABSENT = object()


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
        return _replaced(target, name, _for_class(declared, wrap, None))
    has_own = name in getattr(target, "__dict__", ())
    if not has_own and isinstance(declared, types.FunctionType):
        return _replaced(type(target), name, _for_class(declared, wrap, target))
    return _replaced(target, name, wrap(getattr(target, name), 0, None))


def _for_class(declared: Any, wrap: Wrap, only: object) -> object:
    if isinstance(declared, classmethod):
        return classmethod(wrap(declared.__func__, 1, None))
    if isinstance(declared, staticmethod) or not hasattr(declared, "__get__"):
        return staticmethod(wrap(getattr(declared, "__func__", declared), 0, None))
    if isinstance(declared, types.FunctionType):
        return wrap(declared, 1, only)

    def bind_and_call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return declared.__get__(self, type(self))(*args, **kwargs)

    return wrap(bind_and_call, 1, only)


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
