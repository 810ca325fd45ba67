"""Reads the user's loops from their source, to tell one that only waits from one that works."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import types
from collections.abc import Iterator

from pytest_hpcinvariants.frames import is_runner_file
from pytest_hpcinvariants.sanitizer.state.sources import source_text

_ENDLESS = {"count", "cycle", "repeat", "iter"}
_READERS = {"Sync", "all", "any", "item", "max", "min", "sum", "tolist", "array_equal"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_C_LOOP_ON_MEMORY = re.compile(r"\bwhile *\((?! *0 *\))|\bfor *\( *; *;")


def user_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """This frame and its callers, less ours, pytest's and the standard library's."""
    while frame is not None:
        if not _is_runners(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


@functools.cache
def is_bare_spin(path: str, line: int) -> bool:
    """Whether the line is a `while not request.Test():` whose body at most sleeps."""
    return any(
        isinstance(loop, ast.While)
        and loop.lineno == line
        and isinstance(loop.test, ast.UnaryOp)
        and _is_a_test(loop.test.operand)
        and all(_does_nothing(statement) for statement in loop.body)
        for loop in _loops(path)
    )


def counters(frame: types.FrameType | None) -> list[object] | None:
    """The numbers that the open-ended loops on this stack compare with a bound, as in `n < 100`.

    None if there is no such loop, but at most a `for` over something that ends.
    """
    values, is_open_ended = [], False
    for each in user_frames(frame):
        path, line = each.f_code.co_filename, each.f_lineno
        is_open_ended |= not linecache.getlines(path)
        for loop in _loops(path):
            if loop.lineno <= line <= (loop.end_lineno or 0):
                is_open_ended = True
                values += [each.f_locals.get(name) for name in _bounded_names(loop)]
    return [each for each in values if isinstance(each, int | float)] if is_open_ended else None


def may_spin(frame: types.FrameType | None) -> bool:
    """Whether a function on this stack, or a helper of one, may wait for a flag in memory."""
    for each in user_frames(frame):
        owner = type(each.f_locals.get("self"))
        near = _named_functions(each.f_code, each.f_globals, owner)
        far = [g for f in near for g in _named_functions(f.__code__, f.__globals__, owner)]
        if any(map(_may_wait_for_memory, [each.f_code, *(f.__code__ for f in near + far)])):
            return True
    return False


def _named_functions(
    code: types.CodeType, module: dict[str, object], owner: type
) -> list[types.FunctionType]:
    scopes = [module, *map(vars, owner.__mro__)]
    named = (scope.get(name) for name in code.co_names for scope in scopes)
    return [each for each in named if type(each) is types.FunctionType]


@functools.cache
def may_spin_in_c(library: str, offset: int) -> bool:
    """Like `may_spin`, for the whole source file of a place in compiled code."""
    return bool(_C_LOOP_ON_MEMORY.search(source_text(library, offset)))


@functools.cache
def _may_wait_for_memory(code: types.CodeType) -> bool:
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    return any(
        code.co_firstlineno <= loop.lineno <= last and any(map(_may_read_memory, ast.walk(loop)))
        for loop in _loops(code.co_filename)
    )


def _may_read_memory(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return not isinstance(node.func, ast.Attribute) or node.func.attr in _READERS
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)


@functools.cache
def _loops(path: str) -> list[ast.While | ast.For]:
    """The loops of a file that do not end by themselves."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    except SyntaxError:  # the file has changed, or is not Python
        return []
    return [
        node
        for node in nodes
        if isinstance(node, ast.While)
        or (isinstance(node, ast.For) and _called_name(node.iter) in _ENDLESS)
    ]


def _bounded_names(loop: ast.AST) -> list[str]:
    return [
        name.id
        for node in ast.walk(loop)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS)
        for name in ast.walk(node)
        if isinstance(name, ast.Name)
    ]


def _is_a_test(node: ast.expr) -> bool:
    name = _called_name(node.value if isinstance(node, ast.Subscript) else node)
    return name in (("test", "testall") if isinstance(node, ast.Subscript) else ("Test", "Testall"))


def _does_nothing(statement: ast.stmt) -> bool:
    is_sleep = isinstance(statement, ast.Expr) and _called_name(statement.value) == "sleep"
    return is_sleep or isinstance(statement, ast.Pass | ast.Continue)


def _called_name(node: ast.expr) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


_is_runners = functools.cache(is_runner_file)
