"""Modules that end in mixnms, through `torch.compile` and `torch.export`."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import mixnms
from tests.support.boxes import SCORER_V1, make_clusters

SETTINGS = mixnms.Settings(iou_threshold=0.6, class_agnostic=True)
SCORER_FILE = str(SCORER_V1)


def dense(boxes, scores, labels):
    class_scores = scores[:, None] * (labels[:, None] == torch.arange(3))
    heads = torch.stack([boxes, boxes + 5]), torch.stack([class_scores, class_scores / 2])
    return mixnms.merge_dense(*heads, candidate_threshold=0.1, multi_label=False)


def tiled(boxes, scores, labels):
    tiles = torch.tensor([0.0, 0, 500, 500]).expand(boxes.shape[0], 4)
    return mixnms.merge(boxes, scores, labels, tiles=tiles, image_size=(900, 500))


ENDINGS = {
    "merge": lambda b, s, _: mixnms.merge(b, s),
    "options": lambda *image: mixnms.merge(*image, max_detections=9, scorer="leader", radius=0.3),
    "settings": lambda *image: mixnms.merge(*image, settings=SETTINGS, radius=0.4),
    "scorer file": lambda *image: mixnms.merge(*image, scorer=SCORER_FILE, score_threshold=0.3),
    "by label": lambda *image: mixnms.merge(
        *image, score_threshold={1: 0.9}, class_groups=[[0, 2]], nested="merge"
    ),
    "tiles": tiled,
    "merge_batch": lambda b, s, c: mixnms.merge_batch(
        [b, b * 2], [s, s], [c, c], settings=SETTINGS
    ),
    "merge_dense": dense,
    "fuse": lambda b, s, c: mixnms.fuse([b, b + 1], [s, s / 2], [c, c], weights=[2, 1]),
    "fuse without labels": lambda b, s, _: mixnms.fuse([b, b + 1], [s, s / 2]),
    "two calls": lambda b, s, _: [mixnms.merge(b, s, radius=r) for r in (0.01, 2.0)],
    "nms": lambda b, s, _: mixnms.nms(b, s, 0.5),
    "batched_nms": lambda *image: mixnms.batched_nms(*image, 0.5),
}


class Head(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending
        self.shift = torch.nn.Parameter(torch.ones(()))

    def forward(self, boxes, scores, labels):
        actual = self.ending(boxes + self.shift, scores, labels)
        if isinstance(actual, torch.Tensor):
            return [actual, boxes[actual]]
        results = actual if isinstance(actual, list) else [actual]
        return [(r.boxes * 2, r.scores, r.labels, r.keep, r.assignment, r.std) for r in results]


def assert_same_on_any_count(traced, eager):
    for objects in 4, 0, 400:
        image = make_clusters(objects, objects=objects, each=5)
        assert_close(traced(*image), eager(*image))


def export(module, **options):
    rows = {0: Dim("rows")}
    return torch.export.export(module, make_clusters(0), dynamic_shapes=(rows,) * 3, **options)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Older Torch must be told to trace outputs whose size depends on the data.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.10"):
        yield


@pytest.mark.parametrize("name", ENDINGS)
@pytest.mark.slow
def test_compile(name):
    head = Head(ENDINGS[name])
    assert_same_on_any_count(torch.compile(head, fullgraph=True, backend="aot_eager"), head)


@pytest.mark.parametrize("mode", [{"dynamic": True, "fullgraph": True}, {}], ids=str)
@pytest.mark.parametrize("name", ["options", "settings", "tiles", "fuse", "batched_nms"])
@pytest.mark.slow
def test_other_modes_of_compile(name, mode):
    head = Head(ENDINGS[name])
    assert_same_on_any_count(torch.compile(head, backend="aot_eager", **mode), head)


@pytest.mark.slow
def test_a_compiled_function_follows_its_options():
    def count(boxes, scores, threshold, limit, settings):
        options = {"score_threshold": threshold, "max_detections": limit, "settings": settings}
        return mixnms.merge(boxes, scores, **options).keep

    compiled = torch.compile(count, fullgraph=True, backend="aot_eager")
    wide = mixnms.Settings(iou_threshold=0.1)
    for options in (0.1, 50, SETTINGS), (0.9, 50, SETTINGS), (0.1, 3, SETTINGS), (0.1, 50, wide):
        assert_close(
            compiled(*make_clusters(0)[:2], *options), count(*make_clusters(0)[:2], *options)
        )


@pytest.mark.parametrize("name", ENDINGS)
def test_export_saved_and_loaded(name, tmp_path):
    head = Head(ENDINGS[name])
    torch.export.save(export(head), tmp_path / "head.pt2")
    assert_same_on_any_count(torch.export.load(tmp_path / "head.pt2").module(), head)


def test_an_exported_program_holds_its_scorer(tmp_path):
    file = tmp_path / "scorer.json"
    mixnms.Scorer.load(SCORER_FILE).save(file)
    program = export(Head(lambda *image: mixnms.merge(*image, scorer=file, score_threshold=0.3)))
    file.unlink()
    assert_same_on_any_count(program.module(), Head(ENDINGS["scorer file"]))


def test_a_module_may_return_the_result_itself(tmp_path):
    class Whole(torch.nn.Module):
        def forward(self, boxes, scores, labels):
            return mixnms.merge(boxes, scores, labels)

    torch.export.save(export(Whole()), tmp_path / "unfiltered.pt2")
    loaded = torch.export.load(tmp_path / "unfiltered.pt2").module()
    for traced in loaded, torch.compile(Whole(), fullgraph=True, backend="aot_eager"):
        assert_close(traced(*make_clusters(1)).boxes, mixnms.merge(*make_clusters(1)).boxes)


def test_a_misspelt_option_fails_the_export():
    with pytest.raises(TypeError, match="unknown option 'radios'"):
        export(Head(lambda *image: mixnms.merge(*image, radios=0.3)))


@pytest.mark.parametrize("name", ["merge", "merge_dense", "fuse", "batched_nms"])
def test_no_boxes_are_known_to_give_no_outputs(name):
    """Otherwise Inductor cannot compile `masks[keep]` for an empty image."""
    program = torch.export.export(Head(ENDINGS[name]), make_clusters(0, objects=0))
    assert not program.range_constraints


def test_fuse_takes_classes_when_compiled():
    def fused(boxes, scores, labels):
        sources = [boxes] * 2, [scores] * 2, [labels, labels + 1]
        return mixnms.fuse(*sources, classes=[[0], range(1, 2)]).scores

    image = torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([0.75]), torch.tensor([0])
    assert torch.compile(fused, backend="eager", fullgraph=True)(*image).tolist() == [0.75, 0.75]
