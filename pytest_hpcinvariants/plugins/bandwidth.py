"""Pytest glue for the bandwidth family."""
