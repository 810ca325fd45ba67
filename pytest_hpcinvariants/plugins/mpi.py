"""Pytest glue for the mpi family."""
