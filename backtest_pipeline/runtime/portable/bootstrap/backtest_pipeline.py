"""Makes `import backtest_pipeline` work in an interpreter that does not have it installed.

The package's parent directory cannot be put on `sys.path`: it may be a site-packages directory
that holds libraries for another Python.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location("backtest_pipeline", Path(__file__).parents[3] / "__init__.py")
assert _spec and _spec.loader
sys.modules[_spec.name] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
