import pytest

from pytest_hpcinvariants.bandwidth import Ceiling, Recorder, Transfers


def recorded(**budget):
    recorder = Recorder(**budget)
    recorder.add(Transfers([0] * 4, [1] * 4, [4096, 8, 8, 8], labels=["dump", *["sum"] * 3]))
    return recorder.check()


@pytest.mark.parametrize(
    ("budget", "broken"),
    [
        ({"max_bytes": 4120, "max_transfers": 4}, []),
        ({"max_bytes": 4119}, ["bandwidth-volume"]),
        ({"max_transfers": 3}, ["bandwidth-volume"]),
        ({"max_bytes": 0, "max_transfers": 0}, ["bandwidth-volume"]),
        ({"ceiling": Ceiling(1), "max_bytes": "4 KiB"}, ["bandwidth-ceiling", "bandwidth-volume"]),
    ],
)
def test_a_budget_holds_to_the_byte(budget, broken, rules):
    assert rules(recorded(**budget)) == broken


def test_the_call_sites_are_listed_by_what_is_over_budget():
    assert str(recorded(max_bytes="2 KiB")).splitlines() == [
        "[bandwidth-volume] 4 transfers moved 4.02 KiB (4,120 bytes): "
        "2.0 times the max_bytes of 2.00 KiB (2,048 bytes)",
        "",
        "       bytes      calls   call site",
        "    4.00 KiB          1   dump",
        "        24 B          3   sum",
    ]
    assert str(recorded(max_transfers=2)).splitlines()[-2].endswith("3   sum")


def test_many_call_sites_are_cut_to_the_largest():
    recorder = Recorder(max_bytes=1)
    recorder.add(Transfers([0] * 50, [1] * 50, range(50), labels=range(50)))
    assert str(recorder.check()).splitlines()[-1].split() == ["780", "B", "40", "40", "more"]


@pytest.mark.parametrize(("budget", "broken"), [(3, []), (2, ["bandwidth-volume"])])
def test_a_budget_counts_all_that_began_unless_it_was_cancelled(budget, broken, rules):
    recorder = Recorder(max_bytes=10 * budget, max_transfers=budget)
    recorder.record(10, 0, 1)
    recorder.begin("still in flight", 10)
    recorder.begin("cancelled", 10)
    recorder.cancel("cancelled")
    with pytest.raises(TimeoutError), recorder.transfer(10):
        raise TimeoutError
    assert rules(recorder.check()) == broken


def test_a_budget_with_nothing_recorded_is_no_pass(rules):
    assert rules(Recorder(max_bytes=1).check()) == ["nothing-checked"]


@pytest.mark.parametrize("count", [-1, 2.5, "10", True, float("nan")])
def test_a_bad_number_of_transfers_is_refused(count):
    with pytest.raises(ValueError, match="not a whole number"):
        Recorder(max_transfers=count)
