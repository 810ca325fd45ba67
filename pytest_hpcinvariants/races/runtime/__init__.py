"""Runs one schedule: a scheduler that lets one thread run at a time, on a virtual clock.

The back ends call into it wherever the user's code would block or could be overtaken. It asks
`search/` which way to go, and keeps a record of what happened for the report.
"""
