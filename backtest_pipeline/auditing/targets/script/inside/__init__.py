"""Code that runs in the script's own interpreter, which may be Python 3.8 to 3.15.

These modules import only the standard library and each other, and return only built-in types.
Their imports must be relative, since the package is loaded by path as `_backtest_audit`.
`server` parses source code and starts each run, which `execute` carries out. `filesystem`
redirects the run's file access, and `startup` extends that to its Python subprocesses. `tracing`
and `tasks` record or replace variables.
"""
