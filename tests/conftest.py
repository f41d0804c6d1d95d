import os
from functools import partial
from pathlib import Path

import pytest
import torch

import tests.support.offline  # noqa: F401
from tests.support.boxes import BACKENDS, GAUSSIANS, MERGERS, SUPPRESSORS
from tests.support.opencv import skip_imports_if_unloadable

skip_imports_if_unloadable()


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real detector output. Once it is named, a missing file is a failure."""
    directory = os.environ.get("MIXNMS_DATA")
    if not directory:
        pytest.skip("needs real detector output: set MIXNMS_DATA (see data/README.md)")
    return Path(directory)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session", params=GAUSSIANS)
def gaussian(request):
    """The options that choose each kind of Gaussian."""
    return GAUSSIANS[request.param]


@pytest.fixture(params=MERGERS)
def merger(request, backend):
    return partial(MERGERS[request.param], backend=backend)


@pytest.fixture(params=SUPPRESSORS)
def suppressor(request, backend):
    return partial(SUPPRESSORS[request.param], backend=backend)


@pytest.fixture(params=[*MERGERS, *SUPPRESSORS])
def get_kept_rows(request, backend):
    """Any box function, giving the rows that it keeps."""

    def keep(*image, **options):
        actual = (MERGERS | SUPPRESSORS)[request.param](*image, backend=backend, **options)
        return getattr(actual, "keep", actual).tolist()

    return keep
