"""What is particular to the Torch backend: its two layouts, and its bounds on work and memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import nms

import mixnms
from mixnms.backends import Batch
from mixnms.backends import torch as backend
from mixnms.backends.torch import seeding, sweep
from tests.support.boxes import assert_identical, compute_agreement, convert_format, make_clusters

LAYOUTS = {"matrices": 2**30, "lists": 0}


class OperationRecorder(TorchDispatchMode):
    """Counts the operations that compute, and records the largest tensor and every dtype."""

    def __init__(self):
        super().__init__()
        self.operation_count, self.max_numel, self.dtypes = 0, 0, set()
        self.scatter_dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.operation_count += not function.is_view
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
            self.dtypes.add(result.dtype)
            if "scatter_reduce" in str(function):
                self.scatter_dtypes.add(result.dtype)
        return result


def record_operations(image, copies=1):
    columns = [torch.cat([field] * copies) for field in image]
    offsets = [len(image[0]) * index for index in range(copies + 1)]
    with OperationRecorder() as recorder:
        backend.create_backend(mixnms.Settings().kernel_config).merge(Batch(*columns, offsets))
    return recorder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_32_images_take_as_many_operations_as_one(monkeypatch, layout):
    monkeypatch.setitem(backend.MAX_MATRIX_CELLS, "cpu", LAYOUTS[layout])
    one, many = record_operations(make_clusters(0)), record_operations(make_clusters(0), copies=32)
    assert one.operation_count == many.operation_count
    assert torch.float64 not in many.dtypes and many.scatter_dtypes == {torch.float32}, "for MPS"


@pytest.mark.parametrize(
    "options", [{}, {"nested": "merge"}, {"temperature": 0.1, "iterations": 3}], ids=str
)
def test_matrices_and_lists_give_the_same_bits(monkeypatch, gaussian, options):
    images = [make_clusters(seed, objects=4 * seed, jitter=0.1) for seed in range(4)]
    images = [(convert_format(boxes, **gaussian), *rest) for boxes, *rest in images]
    results = []
    for cells in LAYOUTS.values():
        monkeypatch.setitem(backend.MAX_MATRIX_CELLS, "cpu", cells)
        lists = zip(*images, strict=True)
        results.append(mixnms.merge_batch(*lists, backend="torch", **gaussian, **options))
    for padded, packed in zip(*results, strict=True):
        assert_identical(padded, packed)


@pytest.mark.parametrize("limit", [(sweep, "MAX_PAIRS_PER_BATCH", 300), (seeding, "MAX_ROUNDS", 2)])
def test_splitting_into_batches_changes_nothing(monkeypatch, limit):
    image = make_clusters(0, objects=30, each=12, extent=150, jitter=0.1)
    expected = mixnms.merge(*image, backend="torch")
    monkeypatch.setattr(*limit)
    actual = mixnms.merge(*image, backend="torch")
    assert compute_agreement([actual], [expected], pixels=1e-4) == 1
    assert torch.equal(actual.assignment, expected.assignment)
    assert torch.equal(mixnms.nms(*image[:2], 0.5, backend="torch"), nms(*image[:2], 0.5))


def test_no_tensor_grows_with_the_square_of_a_crowd(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_PAIRS_PER_BATCH", 10_000)
    assert record_operations(make_clusters(0, objects=1, each=2000)).max_numel < 100_000


def test_a_column_of_boxes_is_no_more_work_than_a_row(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_PAIRS_PER_BATCH", 10_000)
    row = torch.tensor([0.0, 0, 10, 10]) + torch.arange(1000)[:, None] * torch.tensor(
        [12, 0, 12, 0]
    )
    rest = torch.full((1000,), 0.9), torch.zeros(1000, dtype=torch.int64)
    assert (
        record_operations((row[:, [1, 0, 3, 2]], *rest)).operation_count
        < 1.2 * record_operations((row, *rest)).operation_count
    )
