"""The command line as the controller parsed it, for the ranks to parse again.

An `@file` may be standard input, or may be gone by the time that a pool starts, so it is read once.
"""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

import pytest

_FILES = pytest.StashKey[dict[str, list[str]]]()


def read_files(config: pytest.Config, words: Iterable[str]) -> None:
    """Call it before pytest's capture has replaced standard input."""
    files = config.stash.setdefault(_FILES, {})
    for word in words:
        if word.startswith("@") and word not in files:
            # Then it is no file of arguments, or pytest would have refused it already.
            with contextlib.suppress(OSError):
                path = config.invocation_params.dir / Path(word[1:])
                files[word] = os.fsdecode(path.read_bytes()).splitlines()
                read_files(config, files[word])


def expand(config: pytest.Config, words: Iterable[str]) -> list[str]:
    words = list(words)
    read_files(config, words)
    files = config.stash[_FILES]
    return [e for w in words for e in (expand(config, files[w]) if w in files else [w])]


def for_ranks(config: pytest.Config) -> list[str]:
    words = expand(config, map(str, config.invocation_params.args))
    from_ini = config.getini("addopts")
    if (expanded := expand(config, from_ini)) != from_ini:
        words = ["-o", f"addopts={shlex.join(expanded)}", *words]
    return words
