"""The glue's tests use the same archives and folders as the library's."""

import runpy
from pathlib import Path

_library = runpy.run_path(Path(__file__).parents[2] / "phases" / "conftest.py")
archive, disk, disk_root = (_library[name] for name in ("archive", "disk", "disk_root"))
