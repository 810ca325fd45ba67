"""The rules: plain functions from what the model knows to findings. None calls MPI."""
