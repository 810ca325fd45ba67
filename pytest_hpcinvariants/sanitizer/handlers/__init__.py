"""What each intercepted method of mpi4py does instead, with the arguments that it takes."""
