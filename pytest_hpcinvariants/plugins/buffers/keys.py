"""The names that the hooks and the fixture of the buffers family share."""

import pytest

UPDATE_FLAG = "--hpc-update-snapshots"
UPDATES_JUDGE = "snapshot-updates"
#: What a finding on a watched buffer does: "fail", "warn" or "off".
SWEEP_MODE = pytest.StashKey[str]()
