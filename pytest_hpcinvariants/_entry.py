"""The target of the `hpcinvariants` entry point.

Pytest refuses one module under two names, and users name us in several ways. So each
spelling leads to a module that defines no hook and only asks for the real plugin.
"""

pytest_plugins = ["pytest_hpcinvariants.plugin"]
