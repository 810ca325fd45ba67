"""Pytest glue for the buffers family."""
