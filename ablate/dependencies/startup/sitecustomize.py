"""Starts the watcher in a Python process that a watched job has started. Python runs this file by itself."""

import os
import sys
from importlib.machinery import PathFinder

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# The site's own file of this name, which this one hides.
_hidden = PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    from importlib.util import module_from_spec

    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])

if sys.hexversion >= 0x03090000:
    # This may be another interpreter, in which ablate is not installed.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_here))))
    try:
        from ablate.dependencies.watcher import start_in_child
    finally:
        del sys.path[0]
    start_in_child()
