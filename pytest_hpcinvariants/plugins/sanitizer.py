"""Pytest glue for the sanitizer family."""
