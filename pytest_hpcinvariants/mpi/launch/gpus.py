"""Shares a host's GPUs among its ranks, without touching a driver.

Each supervisor does it for its own rank, because only it sees that host's devices.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from pytest_hpcinvariants.mpi.launch.errors import NotEnoughResources

# AMD's runtime applies ROCR_VISIBLE_DEVICES first, and the others index what is left.
_INNER_VARIABLES = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
_OUTER_VARIABLE = "ROCR_VISIBLE_DEVICES"
_INTEL_VARIABLE = "ZE_AFFINITY_MASK"
_INTEL_VENDOR = "0x8086"
_INTEGRATED_GPU = "0000:00:02.0"


def assign(
    per_rank: int, local_rank: int, count: int | None, environ: Mapping[str, str]
) -> dict[str, str]:
    """The variables that give one rank its own devices. `count` overrides detection."""
    variables = [name for name in _INNER_VARIABLES if name in environ]
    variables = variables or [n for n in (_OUTER_VARIABLE, _INTEL_VARIABLE) if n in environ][:1]
    if variables:
        listed = (device.strip() for device in environ[variables[-1]].split(","))
        valid = itertools.takewhile(lambda each: each not in ("", "-1", "NoDevFiles"), listed)
        devices = list(valid)[:count]
    else:
        variables = _INNER_VARIABLES + [_INTEL_VARIABLE] * bool(_intel_gpus(Path("/")))
        devices = [str(index) for index in range(detect() if count is None else count)]
    needed = (local_rank + 1) * per_rank
    if needed > len(devices):
        raise NotEnoughResources(
            f"needs {needed} GPUs on one host ({per_rank} a rank), and {len(devices)} are "
            "available (--hpc-gpus sets the count)"
        )
    return dict.fromkeys(variables, ",".join(devices[needed - per_rank : needed]))


def detect(root: Path = Path("/")) -> int:
    nvidia = sum(map(_is_usable, root.glob("dev/nvidia[0-9]*")))
    amd = 0
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with contextlib.suppress(OSError):  # a device outside our cgroup
            amd += re.search(r"^simd_count [1-9]", node.read_text(), re.MULTILINE) is not None
    # WSL 2 has one file for all GPUs, so there we know only of the first.
    return nvidia or amd or _intel_gpus(root) or int(_is_usable(root / "dev/dxg"))


def _intel_gpus(root: Path) -> int:
    return sum(
        vendor.read_text().strip() == _INTEL_VENDOR
        and vendor.parent.resolve().name != _INTEGRATED_GPU
        and _is_usable(root / "dev/dri" / vendor.parents[1].name)
        for vendor in root.glob("sys/class/drm/renderD*/device/vendor")
    )


def _is_usable(device: Path) -> bool:
    """A scheduler's cgroup denies access to other jobs' devices, and /dev still lists them."""
    return os.access(device, os.R_OK | os.W_OK)
