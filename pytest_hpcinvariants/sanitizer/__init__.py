"""A sanitizer for mpi4py. It has no public names: `--hpc-sanitize` turns it on.

`interception` hands each mpi4py call to a function of `calls/`, which makes the real call and
keeps `model/` up to date. `rules/` turns what the model knows into findings, and never calls MPI.
"""

__all__: list[str] = []
