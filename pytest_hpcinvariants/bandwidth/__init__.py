"""Throughput ceilings: an exact check, a stress search, a correct link and trace readers."""

from pytest_hpcinvariants.bandwidth.ceiling import Ceiling, CeilingReport
from pytest_hpcinvariants.bandwidth.link import SharedLink
from pytest_hpcinvariants.bandwidth.recorder import Recorder
from pytest_hpcinvariants.bandwidth.traces import read_trace
from pytest_hpcinvariants.bandwidth.transfers import Transfers

__all__ = ["Ceiling", "CeilingReport", "Recorder", "SharedLink", "Transfers", "read_trace"]
