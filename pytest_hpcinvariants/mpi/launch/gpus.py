"""Shares a host's GPUs among its ranks, without touching a driver.

The keeper imports this module without the package, so it uses the standard library alone.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

# AMD's runtime applies ROCR_VISIBLE_DEVICES first, and the other two index what is left.
_INNER_VARIABLES = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
_OUTER_VARIABLE = "ROCR_VISIBLE_DEVICES"


class TooFewGpus(Exception):
    pass


def assign(
    per_rank: int, local_rank: int, count: int | None, environ: Mapping[str, str]
) -> dict[str, str]:
    """The variables that give one rank its own devices. `count` overrides detection."""
    variables = [name for name in _INNER_VARIABLES if name in environ]
    if not variables and _OUTER_VARIABLE in environ:
        variables = [_OUTER_VARIABLE]
    if variables:
        listed = (device.strip() for device in environ[variables[-1]].split(","))
        devices = [device for device in listed if device not in ("", "-1", "NoDevFiles")][:count]
    else:
        variables = _INNER_VARIABLES
        devices = [str(index) for index in range(detect() if count is None else count)]
    needed = (local_rank + 1) * per_rank
    if needed > len(devices):
        raise TooFewGpus(
            f"needs {needed} GPUs on one host ({per_rank} a rank), and {len(devices)} are "
            "available (--hpc-gpus sets the count)"
        )
    return dict.fromkeys(variables, ",".join(devices[needed - per_rank : needed]))


def detect(root: Path = Path("/")) -> int:
    nvidia = len(list(root.glob("dev/nvidia[0-9]*")))
    amd = 0
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with contextlib.suppress(OSError):  # a device outside our cgroup
            amd += re.search(r"^simd_count [1-9]", node.read_text(), re.MULTILINE) is not None
    return nvidia or amd
