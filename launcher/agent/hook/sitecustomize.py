"""Loads ddlaunch's hook, and then the sitecustomize that this one hides.

Every Python that a rank starts reads this file, so its syntax suits all of them.
"""

import os
import sys

_self = sys.modules.pop(__name__)
_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.version_info[:2] >= (3, 8) and sys.implementation.name == "cpython":  # noqa: UP036
        __import__("ddlaunch_hook")
finally:
    sys.path[:] = [_path for _path in sys.path if os.path.abspath(_path) != _folder]
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _self)
