"""How far one rank has come in one test."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Progress:
    """What the parts of a session share of the test itself."""

    calls_made: int = 0
    #: Several, where MPI calls back into the user's code or there are threads.
    calls_under_way: int = 0
    #: The calls that changed something, which a poll that found nothing did not.
    steps: int = 0
    #: The fixture of wider scope that is being set up. What it starts may outlive the test.
    fixture: object = None
    has_failed: bool = False
    is_over: bool = False
