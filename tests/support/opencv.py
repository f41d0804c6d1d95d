"""Skip the tests that need OpenCV on a machine where it cannot be loaded.

Ultralytics and SAHI install OpenCV's desktop build, which needs libGL. Servers and containers often
lack it. Whether a test needs OpenCV shows only when it imports one of those, so that import skips.
"""

import os
import sys
from importlib.machinery import ModuleSpec

import pytest


class _SkippingImporter:
    def __init__(self, reason):
        self.reason = reason

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if name == "cv2" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        pytest.skip(self.reason, allow_module_level=True)


def skip_imports_if_unloadable():
    """In CI nothing is skipped: there a missing library is a failure."""
    if os.environ.get("CI"):
        return
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        reason = f"needs OpenCV ({error}): on Debian, apt-get install libgl1 libglib2.0-0"
        sys.meta_path.insert(0, _SkippingImporter(reason))
