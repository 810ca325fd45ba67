"""What Python's own containers hold: mappings, sequences, dataclasses and their like.

As in `libraries`, each content comes with the step that the user would write to reach it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import types
from collections.abc import Mapping
from typing import Any

from pytest_hpcinvariants.buffers.containers.libraries import Contents, key_step

__tracebackhide__ = True


def standard_contents(thing: Any) -> Contents | None:
    """Items and attributes, since a subclass of dict or list may have both."""
    items, names = _items(thing), _attribute_names(thing)
    if items is None and names is None:
        return None
    # Settings whose attributes are their keys are named once.
    names = [name for name in names or () if not _is_also_an_item(thing, name)]
    return itertools.chain(items or (), _attributes(thing, names))


def _items(thing: Any) -> Contents | None:
    if isinstance(thing, Mapping):
        return ((key_step(key), content) for key, content in thing.items())
    if isinstance(thing, list | tuple | collections.deque) and not _is_named_tuple(thing):
        return ((f"[{i}]", content) for i, content in enumerate(thing))
    return None


def _attribute_names(thing: Any) -> list[str] | None:
    """The declared fields, and any others that were set, as by `__post_init__`."""
    if dataclasses.is_dataclass(type(thing)):
        fields = [field.name for field in dataclasses.fields(thing)]
    elif hasattr(type(thing), "__attrs_attrs__"):
        fields = [field.name for field in thing.__attrs_attrs__]
    elif _is_named_tuple(thing):
        fields = list(thing._fields)
    elif isinstance(thing, types.SimpleNamespace):
        fields = []
    elif isinstance(thing, dict | list | tuple | collections.UserDict):
        # The private attributes of such a subclass are its machinery, such as a lock or a parent.
        own = {"data"} if isinstance(thing, collections.UserDict) else set()
        return [name for name in _set_on(thing) if not name.startswith("_") and name not in own]
    else:
        return None
    return list(dict.fromkeys([*fields, *_set_on(thing)]))


def _set_on(thing: Any) -> list[str]:
    """Its slots, and its `__dict__`, asked for so that no `__getattr__` takes that for a key."""
    has_dict = type(thing).__dictoffset__ != 0
    in_dict = [name for name in vars(thing) if isinstance(name, str)] if has_dict else []
    return [*_slots(type(thing)), *in_dict]  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[str]:
    members = (
        each for base in cls.__mro__ if "__slots__" in vars(base) for each in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _is_named_tuple(thing: Any) -> bool:
    return isinstance(thing, tuple) and hasattr(thing, "_fields")


def _is_also_an_item(thing: Any, name: str) -> bool:
    return (
        isinstance(thing, Mapping) and name in thing and thing[name] is getattr(thing, name, None)
    )


def _attributes(thing: Any, names: list[str]) -> Contents:
    for name in names:
        # A cached property appears when it is first read, and reading is no change.
        is_cache = isinstance(getattr(type(thing), name, None), functools.cached_property)
        if not is_cache and hasattr(thing, name):
            yield f".{name}", getattr(thing, name)
