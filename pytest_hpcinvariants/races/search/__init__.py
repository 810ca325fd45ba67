"""Decides which schedule runs next, and names a schedule so that it can be run again.

Nothing here knows of threads, event loops or ranks. Whoever runs a schedule asks
`Choices.choose` wherever it could go more than one way, and the search does the rest.
"""
