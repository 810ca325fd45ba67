import numpy as np
import pytest

from pytest_hpcinvariants.bandwidth import Ceiling, read_trace

LOG = "2, 500000, 0, 4096, 0\n10, 2000000, 1, 65536, 4096, 0x0000\n11, 1000, 2, 1048576, 0\n"


def test_an_entry_is_stamped_at_its_end_and_trims_move_nothing(read, rows):
    expected = [(0.0015, 0.002, 4096), (0.008, 0.010, 65536)]
    np.testing.assert_allclose(rows(read(LOG, "job_lat.1.log")), expected)
    assert read(LOG, direction="write").nbytes.tolist() == [65536]
    assert read(LOG, direction="trim").nbytes.tolist() == [1048576]


def test_the_millisecond_clock_raises_no_false_alarm(read):
    at_100_mb_a_second = "".join(f"{i // 10}, 100000, 0, 10000, 0\n" for i in range(1, 1001))
    assert Ceiling("100 MB/s").check(read(at_100_mb_a_second)).ok
    assert not Ceiling("98 MB/s").check(read(at_100_mb_a_second)).ok


@pytest.mark.parametrize(
    ("text", "file", "message"),
    [
        ("500, 81234, 1, 0, 0\n", "a_lat.1.log", "line 1: a block size of 0 marks an averaged log"),
        (LOG + "12, 30", "a_lat.1.log", "line 4: '12, 30' is not a fio entry"),
        (LOG + "12, 30, 7, 512, 0", "a_lat.1.log", "line 4: direction 7"),
        (LOG + "12, 30, 1, 51", "a_lat.1.log", "line 4: the last entry is cut short"),
        (LOG, "a_bw.1.log", "fio's bw log"),
        (LOG, "a_lat.2_iops.1 (copy).csv", "fio's iops log"),
        (LOG, "bw.log", "fio's bw log"),
        (LOG.replace(",", ";"), "a_lat.1.log", "line 1: .* is not a fio entry"),
        (LOG, "a_slat.log", "fio's slat log"),
    ],
)
def test_other_logs_are_refused(text, file, message, read):
    with pytest.raises(ValueError, match=message):
        read(text, file)


@pytest.mark.parametrize(
    ("text", "file", "hints"),
    [
        (LOG, "a_lat.1.log", []),
        (LOG, "a_clat.1.log", ["read the _lat log"]),
        (LOG + LOG, "a_lat.log", ["--log_unix_epoch=1"]),
    ],
)
def test_a_failure_names_what_the_log_may_have_hidden(read, text, file, hints):
    failure = str(Ceiling(1).check(read(text, file)))
    assert [
        each for each in ("read the _lat log", "--log_unix_epoch=1") if each in failure
    ] == hints


def test_each_jobs_log_is_read_once(tmp_path):
    for name, text in {"lat.1": LOG, "lat.2": LOG, "lat.3": "", "clat.1": LOG}.items():
        (tmp_path / f"a_{name}.log").write_text(text)
    assert len(read_trace(tmp_path / "a_lat.*.log")) == 4
    with pytest.raises(ValueError, match="logs of the same I/Os"):
        read_trace(tmp_path / "a_*lat.*.log")
