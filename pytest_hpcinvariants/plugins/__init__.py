"""Pytest glue. These modules load in every run, so each imports its library only on use."""
