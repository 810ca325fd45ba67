"""Starts ranks under an MPI launcher, and keeps hold of them. It runs in the controller."""
