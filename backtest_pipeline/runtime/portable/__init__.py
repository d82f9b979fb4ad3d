"""Code that loads and calls a model's function, in a worker or in the model's own interpreter.

It must run on Python 3.10 to 3.15 with only pandas (2 or 3) and pyarrow, and so must every module
that it imports.
"""
