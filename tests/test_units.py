import datetime

import numpy as np
import pytest

from pytest_hpcinvariants import units


@pytest.mark.parametrize(
    ("parse", "given", "expected"),
    [
        (units.parse_size, "4 KiB", 4096),
        (units.parse_size, "1.5GB", 1.5e9),
        (units.parse_size, "1e3 bytes", 1000),
        (units.parse_size, np.int64(7), 7),
        (units.parse_rate, "100 GiB/s", 100 * 2**30),
        (units.parse_rate, "25 Gbit/s", 25e9 / 8),
        (units.parse_rate, "10Gbps", 10e9 / 8),
        (units.parse_rate, "10 Gb/s", 10e9 / 8),
        (units.parse_rate, "10 MBps", 10e6),
        (units.parse_rate, "1_000", 1000),
        (units.parse_duration, "20 ms", 0.02),
        (units.parse_duration, "2 min", 120),
        (units.parse_duration, "5 \N{MICRO SIGN}s", 5e-6),
        (units.parse_duration, datetime.timedelta(seconds=3), 3),
    ],
)
def test_quantities_are_parsed(parse, given, expected):
    assert parse(given) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "given", "complaint"),
    [
        (units.parse_rate, "10 gb/s", "bits or bytes"),
        (units.parse_rate, "10 Gib/s", "bits or bytes"),
        (units.parse_rate, "10 GBPS", "bits or bytes"),
        (units.parse_size, "10 mb", "bits or bytes"),
        (units.parse_rate, "10 GB", "unknown unit"),
        (units.parse_duration, "3 m", "unknown unit"),
        (units.parse_duration, "soon", "is not a number of seconds"),
        (units.parse_duration, -1, "not negative"),
        (units.parse_size, float("nan"), "finite"),
        (units.parse_size, True, "is not a number of bytes"),
    ],
)
def test_bad_quantities_name_the_argument_and_the_cause(parse, given, complaint):
    with pytest.raises((TypeError, ValueError), match=f"^limit=.*{complaint}"):
        parse(given, "limit")


def test_quantities_are_printed_with_three_digits():
    assert units.format_size(512) == "512 B"
    assert units.format_size(6 * 2**30) == "6.00 GiB"
    assert units.format_rate(300 * 2**30) == "300 GiB/s"
    assert units.format_duration(0.02) == "20.0 ms"
    assert units.format_duration(1234.5) == "1,234 s"


@pytest.mark.parametrize(
    ("written", "factor", "printed"),
    [
        ("10Gbps", 1.234, "12.3 Gbps"),
        ("1 GB/s", 1500, "1,500 GB/s"),
        ("5 MiB/s", 0.002, "0.01 MiB/s"),
    ],
)
def test_a_rate_is_printed_in_the_unit_that_the_user_wrote(written, factor, printed):
    assert units.format_rate(units.parse_rate(written) * factor, units.unit_of(written)) == printed
