"""Containers, seen through snapshots."""

import collections
import dataclasses
import enum
import functools
import threading
import types

import numpy as np
import pytest

from pytest_hpcinvariants import InvariantError
from pytest_hpcinvariants.buffers import Snapshot, register_type

Grid = collections.namedtuple("Grid", "x spacing")
Scheme = enum.IntEnum("Scheme", "UPWIND CENTRED")


@dataclasses.dataclass
class State:
    fields: dict
    grid: Grid
    step: int = 0
    time: float = float("nan")
    title: str = "run"
    scheme: Scheme = Scheme.UPWIND
    restart: object = None

    def __post_init__(self):
        self.work = types.SimpleNamespace(scratch=bytearray(2))

    @functools.cached_property
    def total(self):
        return self.fields["u"].sum()


@pytest.fixture
def state():
    fields = {"u": np.zeros((2, 3)), "tracers": [np.ones(2), (np.ones(3),)], "spare": []}
    return State(fields, Grid(np.arange(3.0), 0.5))


@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.parametrize(
    ("statement", "told"),
    [
        ('state.fields["tracers"][1][0][2] = 5', 'state.fields["tracers"][1][0] (float64, shape'),
        ("state.grid.x[0] = 1", "state.grid.x (float64"),
        ("state.work.scratch[1] = 1", "state.work.scratch (uint8"),
        ('state.fields["u"] = np.ones((2, 3))', 'state.fields["u"] (float64, shape (2, 3)): '),
        ('state.fields["u"] = np.zeros(6)', "and is now (float64, shape (6,))"),
        ('state.fields["u"] = None', "and is now (None)"),
        ('del state.fields["u"]', 'state.fields["u"] (float64, shape (2, 3)) was removed'),
        ('del state.fields["spare"]', 'state.fields["spare"] (empty) was removed'),
        ('state.fields["spare"].append(1)', 'state.fields["spare"][0] (1) was added'),
        ("state.fields[1, 'a'] = np.zeros(0)", 'state.fields[(1, "a")] (float64, shape (0,)) was'),
        ("state.step += 1", "state.step was 0 and is now 1"),
        ("state.step = '0'", 'state.step was 0 and is now "0"'),
        ("state.time = 0.0", "state.time was nan and is now 0.0"),
        ("state.title += 's'", 'state.title was "run" and is now "runs"'),
        ("state.scheme = Scheme.CENTRED", "was Scheme.UPWIND and is now Scheme.CENTRED"),
        ("state.restart = 'None'", 'state.restart was None and is now "None"'),
        ("state.restart = object()", "state.restart can no longer be read"),
    ],
)
def test_each_kind_of_change_is_named_by_its_path(state, statement, told, digest):
    snap = Snapshot(state, digest=digest)
    snap.assert_unchanged()
    exec(statement)
    with pytest.raises(InvariantError) as caught:
        snap.assert_unchanged()
    assert told in str(caught.value).splitlines()[0]
    assert str(caught.value).count("\nstate.") == 0


def test_equal_contents_are_no_change(state):
    snap = Snapshot(state)
    state.fields = dict(reversed(state.fields.items()))
    state.fields["u"] = np.asfortranarray(state.fields["u"])
    state.step, state.time, state.title = np.float32(0), float("nan"), np.str_("run")
    assert state.total == 0
    snap.assert_unchanged()
    assert snap.diff() == {}


def test_diff_and_ignore_go_by_path(state, failure):
    snap = Snapshot(state)
    state.fields["u"][1, 2] = state.step = 1
    state.fields["tracers"].pop()
    changed = snap.diff()
    assert changed.pop('.fields["u"]').tolist() == [[1, 2]]
    assert changed == {".step": None, '.fields["tracers"][1][0]': None}

    allowed = {".step": ..., '.fields["tracers"]': ...}
    snap.assert_unchanged(ignore={**allowed, '.fields["u"]': np.s_[1]})
    failure("buffer-changed", snap.assert_unchanged, ignore={**allowed, '.fields["u"]': np.s_[0]})
    failure("nothing-checked", snap.assert_unchanged, ignore={"": ...})
    for wrong, reason in [
        ({".ste": ...}, "is no path"),
        ({".step": 0}, "no index"),
        (0, "no index"),
    ]:
        with pytest.raises(ValueError, match=reason):
            snap.assert_unchanged(ignore=wrong)


def test_a_failure_is_short_however_many_arrays_changed(failure):
    arrays = [np.zeros(3) for _ in range(500)]
    snap = Snapshot(arrays)
    for array in arrays:
        array += 1
    message = failure("buffer-changed", snap.assert_unchanged)
    assert message.endswith("... and 484 more changes")
    assert len(message) < 2000


def test_strings_in_an_array_of_objects_are_compared_by_value(failure):
    names = np.array(["ab", None, "None"], object)
    snap, hashed = Snapshot(names), Snapshot(names, digest=True)
    names[0] = "".join("ab")
    snap.assert_unchanged()
    hashed.assert_unchanged()
    names[1] = "None"
    assert '[1]  None  ->  "None"' in failure("buffer-changed", snap.assert_unchanged)
    failure("buffer-changed", hashed.assert_unchanged)


def test_what_cannot_be_compared_is_refused_by_its_path(state):
    loop, deep = [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    for wrong, reason in [
        ({"lock": threading.Lock()}, r'\["lock"\]: a lock is not a buffer.*register_type'),
        ([0, len], r"\[1\]: a builtin_function_or_method is not"),
        (State, ": a type is not"),
        (iter([np.zeros(1)]), ": a list_iterator is not"),
        (np.array([1, {}]), r": an array of dtype object .* the dict at \[1\]"),
        ({object(): 1}, ": a key of type object"),
        ({float("nan"): 1, float("nan"): 2}, r"\[nan\]: two keys"),
        (loop, r"\[0\]: it holds itself"),
        (deep, r"(\[0\])+: it is nested more than 100 deep"),
    ]:
        state.restart = wrong
        with pytest.raises(TypeError, match=rf"^state\.restart{reason}"):
            Snapshot(state)


def test_settings_whose_attributes_are_their_keys_are_a_dict():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    settings = Settings(base=1)
    snap = Snapshot(settings)
    settings["base"] = 2
    assert snap.diff() == {'["base"]': None}
    settings.__dict__ = settings
    assert snap.diff() == {'["base"]': None}


@pytest.mark.parametrize("base", [dict, list, collections.OrderedDict, collections.UserDict])
@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass(init=False)])
def test_a_subclass_has_both_its_items_and_its_attributes_compared(base, decorate):
    fields = decorate(type("Fields", (base,), {"__doc__": "Named."}))([("u", np.zeros(2))])
    fields.halo = np.zeros(2)
    snap = Snapshot(fields)
    fields.halo[0] = 1
    assert list(snap.diff()) == [".halo"]
    fields.clear()
    assert len(snap.diff()) > 1


def test_a_type_of_numbers_is_a_value_and_a_dataclass_with_a_date_is_not():
    @dataclasses.dataclass
    class Frame:
        u: np.ndarray

        def isoformat(self):
            return "2020-01-01"

    state = {"dtype": np.float32, "frame": Frame(np.zeros(1))}
    snap = Snapshot(state)
    state["dtype"], state["frame"].u[0] = float, 1
    assert list(snap.diff()) == ['["dtype"]', '["frame"].u']


def test_a_registered_type_and_its_subclasses_are_read_at_each_comparison(failure):
    class Vec:
        def __init__(self):
            self.values = [0.0, 0.0]

    class GhostedVec(Vec):
        pass

    vectors = {"x": GhostedVec()}
    with pytest.raises(TypeError, match=r"register_type\(GhostedVec, function\)"):
        Snapshot(vectors)
    register_type(Vec, lambda vec: np.array(vec.values))
    snap = Snapshot(vectors)
    snap.assert_unchanged()
    vectors["x"].values[1] = 2.0
    assert '["x"] (float64, shape (2,)): 1 of 2' in failure("buffer-changed", snap.assert_unchanged)

    register_type(GhostedVec, lambda vec: vec.ghosts)
    with pytest.raises(TypeError, match=r'vectors\["x"\]: reading it raised AttributeError'):
        Snapshot(vectors)
    with pytest.raises(TypeError, match="takes a class and a function"):
        register_type(Vec(), vars)


def test_a_slot_that_a_subclass_adds_is_compared():
    @dataclasses.dataclass
    class Flow:
        u: float

    class HeatedFlow(Flow):
        __slots__ = ("never_set", "temperature")

    class Fields(dict):
        __slots__ = ("halo",)

    state = [HeatedFlow(1.0), Fields()]
    state[0].temperature = state[1].halo = np.zeros(2)
    snap = Snapshot(state)
    snap.assert_unchanged()
    state[1].halo[0] = 1
    assert list(snap.diff()) == ["[0].temperature", "[1].halo"]
