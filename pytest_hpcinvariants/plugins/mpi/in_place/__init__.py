"""`mpiexec -n 4 pytest`: the processes that the user launched become the one pool.

After collection rank 0 forks. The copy never touches MPI again and is the controller, with the
terminal and the JUnit file, so the report gets out even when every rank is stuck. Each rank also
forks its supervisor. From there on, `controller/` and `rank/` work as they do for any pool.
"""
