"""Replaces methods of immutable extension types, such as mpi4py's.

CPython does not support this, so all of it stays in this module. Nothing else sees every
call: subclasses are lost at `Split`, and references imported earlier are missed.
"""

from __future__ import annotations

import ctypes
import gc


def replace_attribute(cls: type, name: str, replacement: object) -> object:
    """Set `cls.name`, which `cls` itself must define, and return what was there.

    Raises `RuntimeError` if this interpreter does not take the change.
    """
    original = vars(cls)[name]
    # The only thing that a mapping proxy refers to is the dict behind it.
    for namespace in gc.get_referents(vars(cls)):
        if isinstance(namespace, dict):
            namespace[name] = replacement
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
    if vars(cls)[name] is not replacement:
        raise RuntimeError(f"this Python does not let {cls.__name__}.{name} be replaced")
    return original
