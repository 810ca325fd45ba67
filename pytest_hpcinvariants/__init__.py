"""Pytest markers and fixtures for HPC correctness invariants."""

from pytest_hpcinvariants.findings import Finding, InvariantError, InvariantWarning, Report

__all__ = ["Finding", "InvariantError", "InvariantWarning", "Report"]

# Lets `-p pytest_hpcinvariants` work. See _entry.py for why no hook may be defined here.
pytest_plugins = ["pytest_hpcinvariants.plugin"]
