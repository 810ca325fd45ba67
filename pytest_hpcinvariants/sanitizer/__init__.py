"""A sanitizer for MPI programs. It has no public names: `--hpc-sanitize` turns it on.

`listening` gets each of the user's calls from the seam on MPI, and hands it to a function of
`handlers/`. That makes the real call, and keeps up to date the parts of the `session`: `state/`
holds what this rank knows, and `peers/` what it learns from the others. `tracking` follows each
operation from its start to its completion. `rules/` turns plain data into findings, and never
calls MPI. `end_of_test` lists what a rank leaves behind, and `judging` looks at all ranks at once.
"""

__all__: list[str] = []
