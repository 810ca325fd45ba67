"""Searches for a workload under which a simpy model breaks its ceiling.

`workloads` proposes them, `driver` runs one on a fresh model, `search` judges each run within a
budget of events, `shrink` simplifies one that fails, and `wording` explains it.
"""
