"""fio's latency logs: `time in ms, latency in ns, direction, bytes, ...`, with no header."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

from pytest_hpcinvariants.bandwidth.traces.source import Row, TraceFile

_ENTRY = re.compile(r"\s*(\d{1,20})" + r"\s*,\s*(\d{1,20})" * 3 + r"\s*(?:,[\s\da-fx,]*)?")
_LOG_KIND = re.compile(r"_(lat|clat|slat|bw|iops|clat_hist)(\.\d+)?\.log\b")
_DIRECTIONS = ("read", "write", "trim")


def recognises(file: TraceFile) -> bool:
    first_line = file.text[:4096].lstrip().partition("\n")[0]
    # fio puts a space after each comma, which tells its logs from a CSV that lost its header.
    return bool(_ENTRY.fullmatch(first_line)) and (", " in first_line or ".log" in file.name)


def read(file: TraceFile) -> Iterator[Row]:
    # All of fio's logs have the same columns: only the name says what the second one holds.
    if (kind := _LOG_KIND.search(file.name)) and kind[1] not in ("lat", "clat"):
        raise file.error(
            f"by its name it is fio's {kind[1]} log, which does not say how long a transfer "
            "took: read the _lat log that --write_lat_log makes"
        )
    file.resolution = 1e-3
    for number, line in enumerate(io.StringIO(file.text), 1):
        if not line.strip():
            continue
        if not (entry := _ENTRY.fullmatch(line)):
            expected = "time in ms, latency in ns, direction, bytes"
            raise file.error(f"{line.strip()[:80]!r} is not a fio entry ({expected})", number)
        time, latency, direction, nbytes = map(int, entry.groups())
        if nbytes == 0:
            raise file.error(
                "a block size of 0 marks an averaged log, which has lost the single transfers: "
                "run fio with --log_avg_msec=0",
                number,
            )
        if direction >= len(_DIRECTIONS):
            raise file.error(f"direction {direction} is not 0, 1 or 2 (read, write, trim)", number)
        # An entry is written when its transfer ends. A trim names bytes, but moves none.
        end, verb = time / 1e3, _DIRECTIONS[direction]
        only_by = "direction" if verb == "trim" else None
        yield Row(end - latency / 1e9, end, nbytes, number, verb, only_by=only_by)
