"""One small process beside each rank, which works when the rank cannot.

A supervisor tells the controller how its rank ended, fetches the stack of a rank that is stuck,
and kills the rank as soon as the controller is gone, on whichever host they are. Each rank that
we launch is three processes:

    stub         what the launcher starts, and kills after an MPI_Abort
    supervisor   outside the stub's process group, so it outlives that and can still report
    rank         the real program, in a process group of its own

`stack_service` and `crash_reporter` are the supervisor's two helpers inside the rank.
"""
