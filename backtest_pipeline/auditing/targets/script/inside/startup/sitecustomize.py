"""Attach a Python subprocess of an audited script to the run's mirror.

This directory is first on the subprocess's PYTHONPATH, so Python imports this module at startup.
"""

import sys

if sys.version_info[:2] >= (3, 8):  # noqa: UP036
    from importlib import import_module, machinery, util
    from pathlib import Path

    _directory = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _directory]
    _spec = util.spec_from_file_location("_backtest_audit", _directory.parent / "__init__.py")
    assert _spec
    sys.modules[_spec.name] = util.module_from_spec(_spec)
    import_module("_backtest_audit.filesystem.activation").attach_subprocess()

    # Run the environment's own sitecustomize, which this module shadows.
    _spec = machinery.PathFinder.find_spec("sitecustomize")
    if _spec and _spec.loader:
        _spec.loader.exec_module(util.module_from_spec(_spec))
