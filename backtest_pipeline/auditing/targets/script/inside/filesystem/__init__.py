"""Give a run the perturbed data, and keep its writes away from the user's files.

`mirror` is a copy-on-write overlay of the file system. `redirect`, `native`, `imports` and
`subprocesses` send paths to it, and `write_guard` rejects the writes that bypass it.
"""
