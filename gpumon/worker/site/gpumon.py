"""Stands on a worker's path for the package that it lies in, and makes way for that.

The worker's Python needs no gpumon of its own, and must not see the packages beside ours.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location("gpumon", Path(__file__).parents[2] / "__init__.py")
assert _spec and _spec.loader
sys.modules["gpumon"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["gpumon"])
