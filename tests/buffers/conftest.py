import pytest

from pytest_hpcinvariants import InvariantError


@pytest.fixture
def failure():
    """`failure(rule, function, *arguments)` gives the message of the one finding raised."""

    def failure(rule, function, *arguments, **keywords):
        with pytest.raises(InvariantError) as caught:
            function(*arguments, **keywords)
        [finding] = caught.value.findings
        assert finding.rule == rule
        return finding.message

    return failure
