"""Chrome's trace event JSON, as PyTorch's Kineto writes it: events with `args.bytes`."""

from __future__ import annotations

import collections
import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from pytest_hpcinvariants.bandwidth.traces.source import Row, TraceFile

Event = dict[str, Any]

_COPY_DIRECTION = re.compile(r"\b[HDAP]to[HDAP]\b")
# Beyond this many microseconds (11 days) a clock counts from an epoch, not from the trace's start.
_FAR_FROM_ZERO = 1e12


def recognises(file: TraceFile) -> bool:
    return ".json" in file.path.suffixes or bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', file.text))


def read(file: TraceFile) -> Iterator[Row]:
    size_key = file.columns.get("bytes", "bytes")
    document = _parse(file, size_key)
    events = document.get("traceEvents")
    if not isinstance(events, list):
        raise file.error('it is JSON, but has no list of "traceEvents"')
    spans = list(_spans(file, events, size_key))
    if not spans:
        raise file.error(
            f"no event with a duration has args.{size_key}: "
            'name the argument that holds the size, as in columns={"bytes": "size"}'
        )

    times = [time for _, _, start, duration in spans for time in (start, duration)]
    # The start and the duration are each cut to the clock's step, so an end can be two steps early.
    step = 1.0 if all(time % 1 == 0 for time in times) else max(1e-3, math.ulp(max(times)))
    file.resolution = 2 * step / 1e6
    first = min(start for _, _, start, _ in spans)
    zero = first if first > _FAR_FROM_ZERO else 0
    base = _number(file, document, "baseTimeNanoseconds", "the header", default=0)
    file.origin = Fraction(zero) / 10**6 + Fraction(base) / 10**9

    info = document.get("distributedInfo")
    rank = info.get("rank") if isinstance(info, dict) else None
    for place, event, start, duration in spans:
        name, args = str(event.get("name", "")), event["args"]
        copy = _COPY_DIRECTION.search(name)
        yield Row(
            (start - zero) / 1e6,
            (start - zero + duration) / 1e6,
            _number(file, args, size_key, place),
            place,
            args.get(file.columns.get("direction", "direction"), copy and copy[0]),
            args.get(file.columns.get("rank", "rank"), rank),
            name,
            # A fill has a size, but crosses no link.
            only_by="name" if "memset" in str(event.get("cat")).lower() else None,
        )


def _parse(file: TraceFile, size_key: str) -> dict[str, Any]:
    def drop_other_events(value: Event) -> Event | None:
        """Most of a profile is not transfers, and would fill the memory."""
        is_other = value.get("ph") not in (None, "B", "E") and not _has_size(value, size_key)
        return None if is_other else value

    text = file.text.rstrip()
    if text.lstrip().startswith("[") and not text.endswith("]"):
        # The format lets a program that streams its events leave the list open.
        text = text.removesuffix(",") + "]"
    try:
        document = json.loads(text, object_hook=drop_other_events, strict=False)
    except json.JSONDecodeError as error:
        cause = f"the JSON is broken or cut short at column {error.colno} ({error.msg})"
        raise file.error(cause, error.lineno) from None
    except (RecursionError, ValueError) as error:
        raise file.error(f"the JSON cannot be read ({error})") from None
    return document if isinstance(document, dict) else {"traceEvents": document}


def _spans(
    file: TraceFile, events: list[Any], size_key: str
) -> Iterator[tuple[str, Event, float, float]]:
    """The place, event, start and duration of each complete event or begin-end pair with a size."""
    begun: dict[str, list[tuple[str, Event]]] = collections.defaultdict(list)
    for index, event in enumerate(events):
        if not isinstance(event, dict):
            continue
        place = f"event {index} ({str(event.get('name', 'no name'))[:60]})"
        stack = begun[f"{event.get('pid')} {event.get('tid')}"]
        if event.get("ph") == "X":
            yield (
                place,
                event,
                _number(file, event, "ts", place),
                _number(file, event, "dur", place),
            )
        elif event.get("ph") == "B":
            stack.append((place, event))
        elif event.get("ph") == "E" and stack:
            begin_place, begin = stack.pop()
            if _has_size(event, size_key):
                begin["args"] = event["args"]
            if _has_size(begin, size_key):
                start = _number(file, begin, "ts", begin_place)
                yield begin_place, begin, start, _number(file, event, "ts", place) - start
        elif event.get("ph") == "E" and _has_size(event, size_key):
            raise file.error("it ends a transfer that no event began", place)


def _has_size(event: Event, size_key: str) -> bool:
    return isinstance(event.get("args"), dict) and size_key in event["args"]


def _number(file: TraceFile, fields: Event, key: str, place: str, default: Any = None) -> float:
    """An int stays one: a float cannot hold the nanoseconds since 1970."""
    value = fields.get(key, default)
    try:
        number = json.loads(value) if isinstance(value, str) else value
        if not isinstance(number, bool) and math.isfinite(number):
            return number  # type: ignore[no-any-return]
    except (TypeError, ValueError, OverflowError):
        pass
    cause = f"{key} is {value!r:.60}, not a finite number" if key in fields else f"it has no {key}"
    raise file.error(cause, place)
