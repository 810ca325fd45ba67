"""Starts a pool's ranks: by a fork of the template where no test can tell, and else by a spawn."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import sys

import pytest

from pytest_hpcinvariants.mpi.launch.errors import LaunchError
from pytest_hpcinvariants.mpi.launch.job import Job
from pytest_hpcinvariants.mpi.launch.template_process import TemplateProcess
from pytest_hpcinvariants.plugins.mpi import settings
from pytest_hpcinvariants.plugins.mpi.controller import rank_setup
from pytest_hpcinvariants.plugins.mpi.controller.launching import inherited_environment, launcher_of
from pytest_hpcinvariants.plugins.mpi.marker import Spec

_MIN_START_SECONDS = 120.0
#: Variables that the loader, the C library or Python reads as a program starts.
_READ_AT_EXEC = re.compile(
    r"(LD_|MALLOC_|GLIBC_|PYTHON|LC_|OPENSSL_|COVERAGE_|COV_CORE_|HPCINVARIANTS_).*"
    r"|.*SAN_OPTIONS|.*MALLOC_CONF|LANG|LANGUAGE|LOCPATH|GCONV_PATH|TZ|HOME"
)
_STARTER = pytest.StashKey["Starter"]()


def start_seconds(config: pytest.Config) -> float:
    return max(settings.read(config).timeout, _MIN_START_SECONDS)


class Starter:
    def __init__(self, config: pytest.Config) -> None:
        #: Lines for the summary, which are taken from here.
        self.notes: list[str] = []
        self._config = config
        self._settings = settings.read(config)
        self._template: TemplateProcess | None = None
        self._told: set[str] = set()

    def warm_up(self) -> None:
        """Have the template do its imports while we go on collecting."""
        has_own_launcher = self._settings.launcher or self._settings.hostfile
        wants_fork = self._settings.start == "fork" or (
            self._settings.start == "auto" and not has_own_launcher
        )
        if self._template is None and wants_fork and sys.platform == "linux":
            environ = rank_setup.rank_environment(self._config, inherited_environment())
            folder, preload = self._config.invocation_params.dir, self._settings.preload
            with contextlib.suppress(OSError):  # the launch will fail too, and say why
                self._template = TemplateProcess(
                    rank_setup.rank_command(), environ, folder, preload
                )
                self._config.add_cleanup(self._template.close)

    def launch(self, spec: Spec) -> Job:
        config, launcher = self._config, launcher_of(self._config)
        folder = rank_setup.make_pool_folder(config)
        setup = json.dumps(dataclasses.asdict(rank_setup.make_setup(config, folder, spec)))
        environ = rank_setup.rank_environment(config, launcher.environ)
        template = self._template_for(spec, {**environ, **spec.env})
        environ["PYTEST_HPC_POOL"] = folder.name
        command, cwd = rank_setup.rank_command(), config.invocation_params.dir
        return launcher.launch(spec, command, environ, cwd, setup, template)

    def _template_for(self, spec: Spec, environ: dict[str, str]) -> str | None:
        if self._settings.start == "spawn":
            return None
        self.warm_up()
        is_asked_for = self._settings.start == "fork" or self._config.getoption("verbose", 0) > 0
        if reason := self._why_not_here() or self._why_not_with(spec, environ):
            self._note_spawn(reason, is_shown=is_asked_for)
            return None
        assert self._template is not None
        if problem := self._template.problem(start_seconds(self._config)):
            self._note_spawn(problem, is_shown=True)
            return None
        return self._template.name

    def _why_not_here(self) -> str | None:
        with contextlib.suppress(LaunchError):  # the launch will say that
            if self._settings.start == "auto" and (
                reason := launcher_of(self._config).why_untested_with_fork()
            ):
                return reason
        return "there is no template to fork them from" if self._template is None else None

    def _why_not_with(self, spec: Spec, environ: dict[str, str]) -> str | None:
        assert self._template is not None
        before, preload = self._template.environ, self._settings.preload
        for name in sorted(n for n in {*before, *environ} if before.get(n) != environ.get(n)):
            if _READ_AT_EXEC.fullmatch(name):
                return f"the variable {name} is read as a program starts"
            if preload:
                return f"a preloaded module may have read the variable {name}"
        return "a preloaded module may have seen all GPUs" if spec.gpus and preload else None

    def _note_spawn(self, reason: str, is_shown: bool) -> None:
        if is_shown and reason not in self._told:
            self._told.add(reason)
            self.notes.append(f"its ranks were spawned, not forked: {reason}")


def starter_of(config: pytest.Config) -> Starter:
    if _STARTER not in config.stash:
        config.stash[_STARTER] = Starter(config)
    return config.stash[_STARTER]
