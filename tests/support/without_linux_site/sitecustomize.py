"""Turns Linux off in each Python that has this folder in its PYTHONPATH. See `support/without_linux.py`."""

import importlib.util
import os
import sys

_NAME = "support.without_linux"

if _NAME not in sys.modules:  # the folder `tests` need not be on the path
    _path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "without_linux.py")
    _spec = importlib.util.spec_from_file_location(_NAME, _path)
    sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_NAME])
sys.modules[_NAME].install()
