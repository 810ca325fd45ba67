import datetime

import pytest

from pytest_hpcinvariants.dates import is_day_first, parse_date

AFTERNOON = datetime.datetime(2025, 7, 4, 15, 30)


@pytest.mark.parametrize(
    ("text", "elsewhere_in_the_file"),
    [
        ("2025-07-04t15:30", "31/01/2025"),
        ("20250704 1530", ""),
        ("2025/07/04 15:30:00", ""),
        ("04.07.25 15:30", ""),
        ("4 Jul 2025 15:30", ""),
        ("July 4, 2025 3:30 pm", ""),
        ("4.7.2025 15.30.00", ""),
        ("2025年7月4日 15:30", ""),
        ("2025-07-04 오후 3:30:00", ""),
        ("04/07/2025 03:30:00 p. m.", "31/01/2025"),
        ("04/07/2025 15:30", "31/01/2025"),
        ("7/4/25 3:30:00 PM", "1/31/25"),
    ],
)
def test_a_date_is_read_in_the_order_that_its_file_shows(text, elsewhere_in_the_file):
    assert parse_date(text, is_day_first([text, elsewhere_in_the_file])) == AFTERNOON


def test_an_offset_from_gmt_has_its_everyday_sign():
    assert parse_date("4 Jul 2025 15:30 GMT+2") == parse_date("2025-07-04T13:30Z")


@pytest.mark.parametrize(
    ("text", "day_first", "cause"),
    [
        ("04/07/2025 15:30", None, "whether the day or the month"),
        ("25/07/04 15:30", None, "whether the day or the month"),
        ("7/14/2025 15:30", True, "other dates have the day first"),
        ("2025-07-04", None, "no date with a time of day"),
        ("15:30:00", None, "no year"),
        ("2025-07-04 15:30 CST", None, "CST does not say which offset"),
    ],
)
def test_nothing_is_guessed(text, day_first, cause):
    with pytest.raises(ValueError, match=cause):
        parse_date(text, day_first)
