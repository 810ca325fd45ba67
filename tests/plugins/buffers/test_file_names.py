from pathlib import Path

from pytest_hpcinvariants.plugins.buffers.file_names import golden_stem

MODULE = Path("/project/tests/test_heat.py")


def stored_path(*arguments):
    return Path(f"{golden_stem(*arguments)}.npy")


def test_file_names_are_a_format_that_never_changes():
    def name(*arguments):
        return str(stored_path(MODULE, *arguments).relative_to(MODULE.parent))

    assert (
        name("test_step", "u", None) == "hpc_snapshots/test_heat/test_step.u.d73b18b6e2a68d23.npy"
    )
    assert name("TestPlate::test_step[0.5-\N{GREEK SMALL LETTER MU}]", "after 10", (4, 2)) == (
        "hpc_snapshots/test_heat/TestPlate-test_step-0-5.after-10.4d923e9b891f5bb0.n4-rank2.npy"
    )


def test_no_id_escapes_the_folder_or_collides_even_without_case():
    texts = ["a", "A", "a/b", "a-b", "../../x", "/etc", "..", "", "\0", "\udc80", "con", "é"]
    texts += ["x" * 999, "x" * 999 + "y", "a.n2-rank0"]
    places = [None, (2, 0), (2, 1), (4, 1)]
    paths = [stored_path(MODULE, t, n, p) for t in texts for n in texts for p in places]
    assert len({str(path).casefold() for path in paths}) == len(paths)
    assert {path.parent for path in paths} == {MODULE.parent / "hpc_snapshots" / "test_heat"}
    assert all(path.name.isascii() and len(path.name) < 143 for path in paths)
