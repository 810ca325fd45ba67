import pytest

from pytest_hpcinvariants.bandwidth import read_trace


@pytest.fixture
def read(tmp_path):
    """Save text or bytes, and read it as a trace: `read(content, file="run.csv", **options)`."""

    def read(content, file="run.csv", **options):
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / file, **options)

    return read
