import pytest

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.bandwidth import Recorder


@pytest.fixture
def at_1_gb_a_second():
    """Two transfers at once, a long pause, and one more."""
    recorder = Recorder()
    for nbytes, start, end in [("1 GB", 0, 2), ("1 GB", 1, 2), ("1 GB", 50, 51)]:
        recorder.record(nbytes, start, end)
    return recorder


def test_a_true_figure_passes_and_counts_as_a_check(at_1_gb_a_second):
    assert not at_1_gb_a_second.check().ok
    at_1_gb_a_second.assert_rate("8 Gbit/s", rtol=0)
    at_1_gb_a_second.assert_rate(1.1e9, rtol=0.1)
    assert at_1_gb_a_second.check().ok


@pytest.mark.parametrize(
    ("rate", "slip"),
    [
        ("2.02 GB/s", "A factor of 2: the bytes may be counted twice"),
        ("500 MB/s", "A factor of 2: the time may be of a round trip"),
        ("8 GB/s", "A factor of 8: the figure may be in bits"),
        ("1 Gbps", "A factor of 8: the figure may be in bytes"),
        ("1 GiB/s", "A factor of 1.024**3: the figure may be in GB/s, and be read as GiB/s"),
        ("953.7 MB/s", "A factor of 1.024**2: the figure may be in MiB/s, and be read as MB/s"),
        ("1.06 GB/s", None),
        ("3 GB/s", None),
        ("0 GB/s", None),
    ],
)
def test_a_false_figure_fails_and_a_familiar_factor_is_named(at_1_gb_a_second, rate, slip):
    with pytest.raises(InvariantError) as caught:
        at_1_gb_a_second.assert_rate(rate)
    [finding] = caught.value.findings
    assert finding.rule == "bandwidth-claim"
    assert f"{rate.split()[1]} (rtol=0.02)" in finding.message
    assert "test_claims.py:" in finding.location
    assert slip in finding.message if slip else "A factor" not in finding.message


def test_a_figure_with_nothing_to_compare_is_no_pass():
    recorder = Recorder()
    with pytest.raises(InvariantError, match=r"nothing-checked.*no bytes have been recorded"):
        recorder.assert_rate(1)
    recorder.record(1, 5, 5)
    with pytest.raises(InvariantError, match=r"nothing-checked.*took no time"):
        recorder.assert_rate(1)
    with pytest.raises(ValueError, match="rtol='5%' is not a fraction"):
        recorder.assert_rate(1, rtol="5%")
