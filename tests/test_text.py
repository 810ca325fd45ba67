import pytest

from pytest_hpcinvariants.text import decode


@pytest.mark.parametrize("padding", ["", " "])
@pytest.mark.parametrize("text", ["start (µs);Zürich\n1\u00a0048", "bytes\n1,\x1b[31mred\x1b[0m"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_each_encoding_gives_the_text(encoding, text, padding):
    assert decode((text + padding).encode(encoding)) == text + padding


@pytest.mark.parametrize("padding", ["", " "])
@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_another_code_page_keeps_its_figures(encoding, padding):
    assert decode(f"bytes,name\n12,Запись{padding}".encode(encoding)).startswith("bytes,name\n12,")
