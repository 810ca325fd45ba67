import json
import os

import pytest

from pytest_hpcinvariants.phases import check_mlperf

METADATA = "checkpointing_20250710_120000_metadata.json"
SUMMARY = "summary.json"


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


def update(**fields):
    return lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def recode(encoding):
    return lambda path: path.write_bytes(
        ('{"host": "Zürich",\r\n' + path.read_text()[1:]).encode(encoding)
    )


def become_fifo(path):
    path.unlink()
    os.mkfifo(path)


def become_dangling(path):
    path.unlink()
    path.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SUMMARY, os.unlink, "summary.json is missing"),
        (METADATA, os.unlink, "*_metadata.json is missing"),
        (SUMMARY, lambda path: os.truncate(path, 30), "summary.json is truncated or not JSON"),
        (METADATA, lambda path: os.truncate(path, 0), "metadata.json is empty"),
        (SUMMARY, lambda path: os.truncate(path, 1 << 36), "summary.json is too large: 64.0 GiB"),
        (SUMMARY, lambda path: path.write_text("[" * 200_000), "not JSON"),
        (SUMMARY, lambda path: path.write_text("[]"), "summary.json holds [], not a JSON object"),
        (SUMMARY, lambda path: path.write_text("version https://git-lfs"), "git lfs pull"),
        (SUMMARY, become_fifo, "summary.json is not a regular file"),
        (SUMMARY, become_dangling, "summary.json cannot be read"),
        (METADATA, lambda path: path.with_name("b_metadata.json").touch(), "more than one"),
        (SUMMARY, update(end=None), "summary.json: end or end_time is missing"),
        (SUMMARY, update(end="soon"), "summary.json: end='soon' is not a time"),
        (SUMMARY, update(end="10/07/2025 13:00"), "whether the day or the month comes first"),
        (SUMMARY, replace("{", "// mine\n{"), "JSON has no comments"),
        (SUMMARY, replace("}", ",}"), "no comma after the last item"),
        (SUMMARY, update(end=float("nan")), "summary.json: end is nan"),
        (SUMMARY, update(end="2025-07-10T12:00:00"), "the end is 120 s before the start"),
        (SUMMARY, update(end="2025-07-10T13:00:00Z"), "has no time zone"),
        (METADATA, update(invocation_start_time=1.8e12), "must be an ISO 8601 time or epoch sec"),
        (METADATA, update(invocation_start_time=9, invocation_end_time=8), "1 s before the start"),
        (METADATA, update(verification="INVALID"), "verification is 'INVALID', but must be"),
        (METADATA, update(verification=None), "metadata.json: verification is missing"),
        (METADATA, update(args="Namespace()"), "args.num_checkpoints_write is missing"),
        (METADATA, replace('read": 10', 'read": true'), "args.num_checkpoints_read is True"),
        (METADATA, replace('read": 10', 'read": -1'), "args.num_checkpoints_read is -1"),
    ],
)
def test_damage_fails_one_workload_and_names_file_and_field(archive, name, damage, message):
    _, read = archive.split(archive.folder("damaged"))
    archive.split(archive.folder("sound"))
    damage(read / name)
    report = check_mlperf(archive.root)
    [finding] = report.findings
    assert (finding.severity, finding.location) == ("error", str(read.parent))
    assert message in finding.message
    assert read.name in finding.message
    assert [gap.workload for gap in report.gaps] == ["closed/Acme/sound/llama3-8b"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((SUMMARY, recode(encoding)) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        (SUMMARY, update(start="10.07.2025 12:02:00", end="10 Jul 2025 12:03:40")),
        (SUMMARY, update(start="10/07/2025 12:02:00", end="13/07/2025 12:03:40")),
        (SUMMARY, lambda path: path.rename(path.with_suffix(".JSON"))),
        (SUMMARY, replace('"start"', '"start_time"')),
        (SUMMARY, replace('"end"', '"end_time"')),
        (SUMMARY, lambda path: path.rename(path.with_name("0_summary.json"))),
        (METADATA, replace('read": 10', 'read": "10"')),
        (METADATA, replace('read": 10', 'read": 10.0')),
        (METADATA, lambda path: path.with_name(f"._{METADATA}").touch()),
    ],
)
def test_harmless_differences_change_nothing(archive, name, change):
    _, read = archive.split(archive.folder(), gap=20)
    change(read / name)
    report = check_mlperf(archive.root)
    assert (report.findings, [gap.seconds for gap in report.gaps]) == ([], [20])


def test_a_sizing_command_is_not_an_invocation(archive):
    archive.split(archive.folder())
    sizing = archive.run(archive.folder(), 10, 10, name="sizing", args={"command": "datasize"})
    (sizing / SUMMARY).unlink()
    assert check_mlperf(archive.root).findings == []
