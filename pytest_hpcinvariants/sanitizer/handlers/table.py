"""Names the methods that a module of `calls/` handles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

#: Called with the session, the call, the real method, and then the method's own arguments.
Handler = Callable[..., Any]
Real = Callable[..., Any]

H = TypeVar("H", bound=Handler)


class Table:
    def __init__(self) -> None:
        self.handlers: dict[tuple[type, str], Handler] = {}

    def handles(self, cls: type, *names: str) -> Callable[[H], H]:
        """Names that this version of mpi4py does not define on `cls` are left out."""

        def register(handler: H) -> H:
            self.handlers |= {(cls, name): handler for name in names if name in vars(cls)}
            return handler

        return register
