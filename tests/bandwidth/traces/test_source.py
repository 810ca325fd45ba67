import gzip

import pytest

from pytest_hpcinvariants.bandwidth import read_trace, traces
from pytest_hpcinvariants.bandwidth.traces import source

CSV = "start,end,bytes\n0,1,1\n0,1,1\n"


def test_a_large_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(2**36)
    with pytest.raises(ValueError, match=r"huge\.csv: it has more than 256 MiB"):
        read_trace(tmp_path / "huge.csv")


def test_the_limit_holds_for_the_unpacked_size(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match=r"unpacks to more than 1\.00 MiB"):
        read(gzip.compress(b"\n" * 2**19) * 3)


def test_the_number_of_transfers_is_limited(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_TRANSFERS", 1)
    with pytest.raises(ValueError, match="more than 1 transfers"):
        read(CSV)


def test_a_cut_gzip_file_is_refused(read):
    with pytest.raises(ValueError, match="damaged or cut short"):
        read(gzip.compress(CSV.encode())[:-9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "give one of darshan, chrome, fio, csv"),
        ({"columns": {"size": "bytes"}}, "the key 'size'"),
        ({"columns": {"rank": "pe"}}, "no column 'pe'"),
        ({"time_unit": "ticks"}, "time_unit='ticks' is unknown"),
        ({"decimal": ";"}, "decimal=';'"),
        ({"format": "fio", "time_unit": "ms"}, "are for CSV"),
    ],
)
def test_bad_options_are_refused(options, message, read):
    with pytest.raises(ValueError, match=message):
        read(CSV, **options)
