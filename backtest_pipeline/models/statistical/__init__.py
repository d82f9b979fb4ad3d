"""Classical methods, as functions of a (series, period) array with NaN for gaps.

They are vectorized over series, but each series' result is bitwise independent of the others.
"""
