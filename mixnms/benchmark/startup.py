"""What the first calls in a new process cost, on top of importing Torch."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mixnms

_INSTALLED = Path(mixnms.__file__).parents[1]
_USUAL_PATHS = "merge, alternatives=False, merge_dense, tiles= and fuse"

# It prints the seconds up to the end of the first call and of the last. Every release can run it.
_FIRST_CALLS = """
import time, torch
boxes, scores = torch.tensor([[0.0, 0, 9, 9], [1, 0, 9, 9]]), torch.tensor([0.9, 0.8])
labels, tiles = torch.tensor([0, 1]), torch.tensor([[0.0, 0, 9, 9], [0, 0, 20, 20]])
rows = torch.cat([boxes, scores[:, None], scores[:, None]], 1).T.contiguous()[None].transpose(1, 2)
start = time.perf_counter()
import mixnms
mixnms.merge(boxes, scores, labels)
print(time.perf_counter() - start)
mixnms.merge(boxes, scores, labels, alternatives=False)
mixnms.merge_dense(rows[..., :4], rows[..., 4:], box_format="cxcywh")
mixnms.merge(boxes, scores, labels, tiles=tiles)
mixnms.fuse([boxes, boxes], [scores, scores], [labels, labels])
print(time.perf_counter() - start)
"""


def time_startup(checkout: Path = _INSTALLED) -> dict[str, float]:
    """Times with an empty cache, and then with a filled one, of the package in `checkout`."""
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        for state in "compiling", "from the cache":
            # `python -c` imports from its working directory before any other.
            command = [sys.executable, "-c", _FIRST_CALLS]
            first, last = subprocess.check_output(command, env=environment, cwd=checkout).split()
            seconds |= {f"{state}: merge": float(first), f"{state}: {_USUAL_PATHS}": float(last)}
    return seconds
