"""Reads Darshan logs with extended tracing (DXT), through the `darshan` package.

DXT has a segment for each read and write, with times in seconds since the job's start.
"""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator

from pytest_hpcinvariants.bandwidth.traces.rows import Row, Rows
from pytest_hpcinvariants.bandwidth.traces.source import TraceFile
from pytest_hpcinvariants.findings import InvariantWarning

_MAGIC = 6567223
_ZLIB = bytes(4)
_CHUNK = 2**14
_LAYERS = {"DXT_POSIX": "POSIX", "DXT_MPIIO": "MPI-IO"}


def recognises(file: TraceFile) -> bool:
    return file.content[8:16] in (_MAGIC.to_bytes(8, "little"), _MAGIC.to_bytes(8, "big"))


def read(file: TraceFile) -> Rows:
    return Rows.of(_segments(file))


def _segments(file: TraceFile) -> Iterator[Row]:
    try:
        from darshan.backend import cffi_backend as darshan
    except ImportError:
        raise ImportError(
            f"{file.path} is a Darshan log, which needs the darshan package: "
            "pip install darshan (the extra [darshan])"
        ) from None

    log = darshan.log_open(str(file.path))
    if not log["handle"]:
        raise file.error("the darshan package cannot open it: it is damaged, packed, or too new")
    try:
        modules = darshan.log_get_modules(log)
        _verify(file, sum(module["len"] for module in modules.values()))
        layers = [module for module in _LAYERS if module in modules]
        if not layers:
            raise file.error("it has no DXT records: run the job with DXT_ENABLE_IO_TRACE=1")
        for module in layers:
            if modules[module]["partial_flag"]:
                message = f"{file.path}: Darshan ran out of memory, so {module} lacks transfers"
                warnings.warn(message, InvariantWarning, stacklevel=5)
            layer = _LAYERS[module]
            # MPI-IO calls POSIX, so reading both would count each byte twice.
            only_by = None if module == layers[0] else "name"
            while (record := darshan.log_get_dxt_record(log, module)) is not None:
                rank = record["rank"]
                for verb in ("read", "write"):
                    place = f"{layer} {verb} on rank {rank}"
                    for segment in record[f"{verb}_segments"]:
                        start, end = segment["start_time"], segment["end_time"]
                        yield Row(start, end, segment["length"], place, verb, rank, layer, only_by)
    finally:
        darshan.log_close(log)


def _verify(file: TraceFile, length: int) -> None:
    """Unpack the modules' zlib streams, which are the log's last `length` bytes.

    The C library has no size limit, takes a cut for the last record, and hands out damaged ones.
    """
    if file.content[16:20] != _ZLIB:
        return
    damaged = file.error("its records are damaged or cut short")
    if length > len(file.content):
        raise damaged
    stream, size = None, 0
    try:
        for offset in range(len(file.content) - length, len(file.content), _CHUNK):
            chunk = file.content[offset : offset + _CHUNK]
            while chunk:
                if stream is None or stream.eof:
                    stream = zlib.decompressobj(wbits=47)  # With a zlib or a gzip header.
                size += len(stream.decompress(chunk))
                file.limit_size(size, "unpacks to")
                chunk = stream.unused_data
    except zlib.error:
        raise damaged from None
    if stream is not None and not stream.eof:
        raise damaged
