"""Tells from the call stack whether the user's code is behind a request for a file or a variable."""

from __future__ import annotations

import os
import sys
from types import FrameType

# Who asks.
USER = "user"  # the user's code, alone or through the standard library
LIBRARY = "library"  # an installed library that the user's code has called
UNKNOWN = "unknown"  # a library, in a thread or a process that has no caller to show
NOBODY = "nobody"  # ablate itself, or the machinery of imports and tracebacks

_STANDARD, _PRODUCT = "standard", "product"
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_PRODUCT_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_SCRIPTS_FOLDER = os.path.join(sys.prefix, "bin", "")
_INSTALLED = ("/site-packages/", "/dist-packages/", "/huggingface/modules/")
# They are libraries also where a checkout of theirs is installed as editable.
_TRAINING_LIBRARIES = frozenset({"torch", "transformers", "trl", "peft", "accelerate", "datasets", "vllm"})
# They read source files and list folders for reasons of their own.
_MACHINERY = (
    *("importlib._boot", "importlib.metadata", "_frozen_importlib", "zipimport", "site"),
    *("inspect", "tempfile", "sysconfig", "gettext", "locale"),
)
_MACHINERY_OF_OTHERS = ("pkgutil", "linecache")  # the same, unless the user's code calls them itself
# ablate's modules that call a component, which may come from an installed package.
_CALLS_COMPONENTS = (
    "ablate.tasks.components.calling",
    "ablate.tasks.components.loading",
    "ablate.spec.usercode",
    "ablate.evaluate.harness.tasks",  # lm-eval reads the files of a user's task
)


class Callers:
    def __init__(self, project: str) -> None:
        self._project = os.path.join(project, "")
        self._kinds: dict[str, str] = {}

    def is_users(self, path: str, module: str = "") -> bool:
        """Return whether a source file is the user's own, and no part of Python, ablate or a library."""
        return self._kind(path, module) == USER

    def asking(self, frame: FrameType | None, past_libraries: bool = True) -> str:
        """Return who is behind `frame`'s call. Without `past_libraries`, a library's call is nobody's."""
        through_library = in_product = False
        called = ""
        while frame is not None:
            module = frame.f_globals.get("__name__") or ""
            kind = self._kind(frame.f_code.co_filename, module)
            if kind == USER:
                return LIBRARY if through_library else USER
            if called in _MACHINERY_OF_OTHERS and module != called:
                return NOBODY
            called = module
            if kind == _STANDARD:
                if module.startswith(_MACHINERY) or (module == "runpy" and not through_library):
                    return NOBODY
            elif module in _CALLS_COMPONENTS:
                return LIBRARY if through_library and not in_product else NOBODY
            elif module.startswith("ablate.launch.") or not past_libraries:  # a job begins in `launch`
                return NOBODY
            else:
                through_library = True
                in_product = in_product or kind == _PRODUCT
            frame = frame.f_back
        return NOBODY if in_product else UNKNOWN

    def nearest_of_user(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def _kind(self, path: str, module: str) -> str:
        if path not in self._kinds:
            self._kinds[path] = self._classify(path, module)
        return self._kinds[path]

    def _classify(self, path: str, module: str) -> str:
        if path.startswith(("<", _OWN_FOLDER)):
            return _STANDARD
        if path.startswith(_PRODUCT_FOLDER):
            return _PRODUCT
        if any(part in path for part in _INSTALLED) or path.startswith(_SCRIPTS_FOLDER):
            return LIBRARY
        if path.startswith(_STANDARD_FOLDER):
            return _STANDARD
        outside = os.path.isabs(path) and not path.startswith(self._project)
        return LIBRARY if outside and module.partition(".")[0] in _TRAINING_LIBRARIES else USER


def is_installed(path: str) -> bool:
    """Return whether a file belongs to Python, ablate or an installed package."""
    folders = (_STANDARD_FOLDER, _PRODUCT_FOLDER, _SCRIPTS_FOLDER)
    return path.startswith(folders) or any(part in path for part in _INSTALLED)
