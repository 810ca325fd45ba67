"""Pytest glue for the races family."""
