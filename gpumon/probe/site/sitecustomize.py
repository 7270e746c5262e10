"""Starts gpumon's probe, and then the ``sitecustomize`` that this one hides.

Every Python that the job starts reads this file, so even Python 2 must be able to.
"""

import os
import sys

if os.environ.get("GPUMON_PROBE") and sys.version_info >= (3, 9):
    try:
        __import__("_gpumon_probe").install()
    except Exception:
        pass  # gpumon notices that no hello came

_folder = os.path.dirname(os.path.abspath(__file__))
_entries = [os.path.abspath(_entry) for _entry in sys.path]
if __name__ == "sitecustomize" and _folder in _entries:
    _place = _entries.index(_folder)
    _own_entry, _own_module = sys.path.pop(_place), sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        # Inductor and multiprocessing hand sys.path on to their children.
        sys.path.insert(_place, _own_entry)
        sys.modules.setdefault(__name__, _own_module)
