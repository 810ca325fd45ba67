"""Pytest glue for the phases family."""
