"""After `warm_up`, a call neither compiles nor loads a kernel."""

import subprocess
import sys

import pytest

PROGRAM = """
import mixnms
import numpy as np

mixnms.warm_up(dense=True)
mixnms.backends.numba.compile_kernel = None
boxes, scores = [[0.0, 0, 9, 9]], [0.9]
assert len(mixnms.merge(boxes, scores, ["car"])) == 1
assert len(mixnms.merge(np.float32(boxes), np.float32(scores))) == 1
assert len(mixnms.merge_dense(boxes, [scores])) == 1
"""


@pytest.mark.slow
def test_warm_up_covers_python_lists():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
