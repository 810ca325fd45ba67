"""What a buffer may hold and where it may change. These names work without pytest."""

from pytest_hpcinvariants.buffers import rules
from pytest_hpcinvariants.buffers.inspection import inspect_buffer
from pytest_hpcinvariants.buffers.layouts import Layout
from pytest_hpcinvariants.buffers.snapshots import Snapshot

__all__ = ["Layout", "Snapshot", "inspect_buffer", "rules"]
