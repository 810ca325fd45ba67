"""Options with their ini twins, and marker arguments, read the same way for every family."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NoReturn, TypeVar

import pytest

T = TypeVar("T")

_with_ini_twin: dict[str, Literal["bool", "string"]] = {}


def add_option(
    parser: pytest.Parser, flag: str, help: str, metavar: str | None = None, ini: bool = True
) -> None:
    """Add `--hpc-some-name` and its ini twin `hpc_some_name`. With no metavar it is a switch."""
    group = parser.getgroup("hpcinvariants", "HPC correctness invariants")
    kind: Literal["bool", "string"]
    if metavar is None:
        kind = "bool"
        group.addoption(flag, action="store_true", default=None, help=help)
    else:
        kind = "string"
        group.addoption(flag, metavar=metavar, default=None, help=help)
    if ini:
        parser.addini(_key(flag), help, kind, default=None)
        _with_ini_twin[flag] = kind


def get_option(config: pytest.Config, flag: str, parse: Callable[[Any], T], default: T) -> T:
    """Read an option or else its ini twin. A `ValueError` from `parse` is a usage error."""
    source, value = flag, config.getoption(_key(flag))
    if value is None:
        source = _key(flag)
        value = get_ini(config, source) if flag in _with_ini_twin else None
    if value is None:
        return default
    try:
        return parse(value)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{source}: {error}") from None


def get_ini(config: pytest.Config, key: str) -> Any:
    """Read an ini key. A value of the wrong type is a usage error."""
    try:
        return config.getini(key)
    except (TypeError, ValueError, pytest.UsageError) as error:  # the last from pytest 9.2
        wants_text = _with_ini_twin.get(f"--{key}".replace("_", "-")) == "string"
        problem = str(error) if key in str(error) else f"{key}: {error}"
        raise pytest.UsageError(problem + ". Put the value in quotes." * wants_text) from None


def marker_arguments(
    item: pytest.Item, name: str, keywords: Sequence[str], positional: int = 1
) -> dict[str, Any] | None:
    """The closest marker's arguments by keyword, or None if the test has no such marker.

    The first `positional` keywords may be given by position. Anything else fails the test.
    """
    marker = item.get_closest_marker(name)
    if marker is None:
        return None
    try:
        return bind_marker(marker, keywords, positional)
    except ValueError as error:
        misuse(item, str(error))


def bind_marker(marker: pytest.Mark, keywords: Sequence[str], positional: int) -> dict[str, Any]:
    """Like `marker_arguments`, for one marker and with `ValueError` for bad arguments."""
    if len(marker.args) > positional:
        raise ValueError(
            f"too many positional arguments for the {marker.name} marker: "
            f"give them by keyword ({', '.join(keywords)})"
        )
    arguments = dict(zip(keywords, marker.args, strict=False))
    for keyword in marker.kwargs:
        if keyword in arguments:
            raise ValueError(f"the {marker.name} marker got {keyword} twice: give it once")
        if keyword not in keywords:
            raise ValueError(
                f"the {marker.name} marker has no keyword {keyword!r}"
                f"{did_you_mean(keyword, keywords)}. It takes: {', '.join(keywords)}"
            )
    return {**arguments, **marker.kwargs}


def misuse(item: pytest.Item, problem: str) -> NoReturn:
    """End a test that uses us wrongly, with one message and no traceback."""
    raise pytest.fail.Exception(f"{item.nodeid}: {problem}", pytrace=False) from None


def refuse_late_marker(item: pytest.Item, name: str) -> NoReturn:
    """For a marker that decides how the fixtures run, and so cannot come from one."""
    misuse(
        item,
        f"the {name} marker was added during set-up, too late to take effect. Put it on the "
        "test, or add it in pytest_collection_modifyitems.",
    )


def did_you_mean(word: str, known: Collection[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _key(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
