import json
from dataclasses import replace

import numpy as np
import pytest

import mixnms
from mixnms.evaluation import (
    Annotations,
    Candidates,
    FitResult,
    Scheduler,
    compare,
    evaluate,
    fit,
    merge_files,
)
from mixnms.evaluation.experiments import model_selection, scheduling
from mixnms.evaluation.experiments.datasets import Dataset
from mixnms.evaluation.experiments.fitting import DEFAULT, FITTED
from mixnms.evaluation.experiments.folds import assign_sequence_folds
from mixnms.evaluation.experiments.methods import (
    CalibratedMixnms,
    CalibratedNms,
    Mixnms,
    Nms,
    NmsRescorer,
)
from mixnms.evaluation.experiments.runs import Run, fit_method, run_detection, score_run
from mixnms.evaluation.metrics.summary import MetricConfig
from mixnms.evaluation.training.samples import compute_edge_errors
from mixnms.scorer import load_default_scorer
from tests.support.harness import make_candidates, make_coco

HELD_OUT = "id % 4 == 1"


def merged_scores(candidates, scorer):
    image = next(iter(candidates))
    return mixnms.merge(image.boxes, image.scores, image.labels, scorer=scorer).scores


def narrow_boxes(candidates, label=None):
    """A detector that puts the right edge of this class, or of all, 12% too far left."""
    boxes = candidates.boxes.copy()
    is_biased = True if label is None else candidates.labels == label
    boxes[:, 2] -= 0.12 * (boxes[:, 2] - boxes[:, 0]) * is_biased
    return replace(candidates, boxes=boxes)


@pytest.fixture
def calibration_only(monkeypatch):
    """Skip the settings and the network, which take most of a fit's time."""
    monkeypatch.setattr(model_selection, "MIN_IMAGES_FOR_AP_TEST", 10**6)


def test_fit_writes_a_scorer_that_never_saw_the_test_images(
    run_command, ground_truth, candidates, calibration_only
):
    narrow_boxes(candidates).save("a.npz")
    printed = run_command(
        "fit", "a.npz", "-a", "truth.json", "-o", "new/s.json", "--test-images", HELD_OUT
    )
    assert "On held-out images the fitted scorer (calibrated boxes" in printed
    assert "NMS + calibration at" in printed

    held_out = np.repeat(ground_truth.image_ids.astype(int) % 4 == 1, np.diff(ground_truth.offsets))
    moved = replace(ground_truth, boxes=ground_truth.boxes + 5 * held_out[:, None])
    cell = fit("a.npz", moved, test_images=HELD_OUT).comparison.cells[FITTED]["a"]
    assert cell.run.scorers == (mixnms.Scorer.load("new/s.json"),)
    assert cell.metrics.images == 6


def test_an_unbiased_detector_gets_the_default(work_directory, run_command, calibration_only):
    printed = run_command("fit", "a.npz", "-a", "truth.json", "-o", "s.json")
    assert "no gain beyond chance" in printed
    assert mixnms.Scorer.load("s.json") == load_default_scorer(2)


def test_offsets_are_keyed_by_the_detectors_labels(
    ground_truth, candidates, calibration_only, write_config
):
    """Category 1 is the detector's label 0, and its label 1 is another, unbiased category."""
    biased = narrow_boxes(candidates, label=1)
    replace(biased, labels=np.searchsorted([1, 3, 7], biased.labels)).save("a.npz")
    fit("a.npz", ground_truth, labels="index").scorer.save("s.json")
    boxes = np.array([[0.0, 0, 100, 100], [200, 0, 300, 100]])
    result = mixnms.merge(boxes, np.array([0.6, 0.6]), np.array([0, 1]), scorer="s.json")
    growth = (result.boxes[:, 2] - boxes[result.keep, 2])[np.argsort(result.labels)]
    assert growth[0] > 8
    assert growth[0] > 2 * abs(growth[1])

    outputs = [
        mixnms.merge(it.boxes, it.scores, it.labels, scorer="s.json")
        for it in Candidates.load("a.npz")
    ]
    columns = zip(*((it.boxes, it.scores, it.labels) for it in outputs), strict=True)
    expected = evaluate(
        Candidates.from_images(*columns, biased.image_ids), ground_truth, labels="index"
    )
    merged = merge_files(["a.npz"], annotations=ground_truth, labels="index", scorer="s.json")
    assert evaluate(merged, ground_truth).ap == pytest.approx(expected.ap)
    config = write_config(
        detectors={"a": {"files": "a.npz", "labels": "index"}},
        methods=[{"use": "mixnms", "options": {"scorer": "s.json"}}],
    )
    assert compare(config).cells["mixnms"]["a"].metrics.ap == pytest.approx(expected.ap)


@pytest.mark.parametrize("degrees", [0, 35])
def test_a_calibration_recovers_the_edges_of_rotated_boxes(ground_truth, degrees):
    """Each detection lacks the last 15% of its object, along the object's own axis."""
    corners = ground_truth.boxes
    sizes, angles = corners[:, 2:] - corners[:, :2], np.full(len(corners), degrees)
    true_boxes = np.column_stack(
        [corners[:, :2] + 1000 * np.arange(len(corners))[:, None], sizes, angles]
    )
    boxes, (cos, sin) = true_boxes.copy(), (f(np.deg2rad(degrees)) for f in (np.cos, np.sin))
    boxes[:, :3] -= 0.15 * sizes[:, :1] * [cos / 2, -sin / 2, 1]
    fields = (
        np.full(len(boxes), 0.8),
        ground_truth.labels,
        ground_truth.image_ids,
        ground_truth.offsets,
    )
    dataset = Dataset.load([Candidates(boxes, *fields)], replace(ground_truth, boxes=true_boxes))
    scorer = fit_method(CalibratedMixnms(), [dataset], seed=0)
    result = mixnms.merge(boxes, *fields[:2], box_format="cxcywhr", scorer=scorer)
    errors = compute_edge_errors(result.boxes, true_boxes[result.keep])
    assert np.abs(errors).mean(axis=0).max() < 0.04


def test_calibrated_methods_of_a_config_fit_on_the_other_images(write_config, candidates):
    narrow_boxes(candidates).save("a.npz")
    nms = {"options": {"iou_threshold": 0.5}}
    methods = [
        {"use": "nms", **nms},
        {"use": "nms_calibrated", **nms},
        {"use": "mixnms"},
        {"use": "mixnms_calibrated"},
    ]
    comparison = compare(write_config(methods=methods, folds=2))
    assert comparison.gain("NMS + calibration").ap > 3
    assert comparison.gain("mixnms + calibration", over="mixnms").ap > 3


def test_nms_with_an_absent_calibration_is_nms(candidates):
    for image in candidates:
        actual, expected = (
            it(0.7).build_postprocessor(None)([image], None) for it in (CalibratedNms, Nms)
        )
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
        np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.parametrize(
    ("pattern", "group_size"),
    [
        ("", 6),
        ("frame{frame}.png", 6),
        ("video{video}/{frame:04}.png", 8),
        ("clip{video}_{frame}_jpg.rf.a{frame}f3.jpg", 8),
    ],
)
def test_consecutive_frames_share_a_fold(ground_truth, pattern, group_size):
    names = [pattern.format(video=frame // 8, frame=frame) for frame in range(24)]
    shuffled = np.random.default_rng(0).permutation(ground_truth.image_ids)
    folds = assign_sequence_folds(replace(ground_truth, file_names=names).select(shuffled), 4)
    groups = np.reshape([folds[id_] for id_ in ground_truth.image_ids], (-1, group_size))
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == len(groups)


@pytest.mark.slow
def test_fit_raises_the_object_threshold_for_overlapping_objects(ground_truth):
    """Every object has a neighbour at IoU 0.65, and the detector finds both."""
    boxes = ground_truth.boxes + [[1000, 0, 1000, 0]] * np.arange(len(ground_truth.boxes))[:, None]
    widths = (boxes[:, 2] - boxes[:, 0])[:, None] * [1, 0, 1, 0]
    boxes = np.stack([boxes, boxes + 0.21 * widths], axis=1)
    pairs = {name: getattr(ground_truth, name).repeat(2) for name in ("labels", "crowd", "areas")}
    crowds = replace(
        ground_truth, boxes=boxes.reshape(-1, 4), offsets=2 * ground_truth.offsets, **pairs
    )
    fields = (
        np.tile([0.9, 0.85], len(boxes)),
        crowds.labels,
        ground_truth.image_ids,
    )
    candidates = Candidates(boxes.reshape(-1, 4), *fields, crowds.offsets)
    assert fit(candidates, crowds).scorer.reduction.object_iou_threshold == 0.7


@pytest.mark.slow
def test_more_images_move_the_scorer_further(tmp_path):
    (tmp_path / "many.json").write_text(json.dumps(make_coco(images=200)))
    ground_truth = Annotations.from_coco(tmp_path / "many.json")
    dataset, distances = Dataset.load([make_candidates(ground_truth)], ground_truth), []
    for count in 1, 200:
        some = dataset.select(ground_truth.image_ids[:count].tolist())
        network = fit_method(Mixnms(), [some], seed=0, from_scratch=False).network
        distances.append(
            np.linalg.norm(np.subtract(network.score, load_default_scorer(2).network.score))
        )
    assert 0 < 1.5 * distances[0] < distances[1]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [({}, 8), ({"weight_power": 2}, 2)])
def test_fit_chooses_the_settings_that_were_left_open(ground_truth, options, expected):
    """The leaders are exact and the members too wide or too narrow, so averaging harms."""
    boxes = np.repeat(ground_truth.boxes, 5, axis=0)
    is_member = np.arange(len(boxes)) % 5 > 0
    signs = np.resize([1, -1], len(boxes) // 5).repeat(5)
    boxes[:, 2] += 0.18 * (boxes[:, 2] - boxes[:, 0]) * is_member * signs
    fields = (
        np.where(is_member, 0.7, 0.9),
        np.repeat(ground_truth.labels, 5),
        ground_truth.image_ids,
    )
    result = fit(Candidates(boxes, *fields, 5 * ground_truth.offsets), ground_truth, **options)
    scorer = result.comparison.cells[FITTED]["candidates"].run.scorers[0]
    assert scorer.reduction.weight_power == expected


@pytest.mark.slow
def test_rotated_boxes_are_fitted_on(data_dir):
    ground_truth = Annotations.from_coco(data_dir / "scenes/solar.json")
    dataset = Dataset.load([data_dir / "scenes/solar.npz"], ground_truth)
    rest, options = dataset.split(set(dataset.ground_truth.image_ids[::2].tolist()))
    scorer = fit_method(Mixnms(), [options], seed=0, from_scratch=False)
    fitted, default = (
        score_run(
            Run("", "", Mixnms(), scorers=(each,)), rest, MetricConfig(resamples=0)
        ).metrics.ap
        for each in (scorer, load_default_scorer(2))
    )
    assert default != fitted > default - 0.5


@pytest.mark.parametrize("degrees", [0, 30, -75])
@pytest.mark.parametrize("crosswise", [False, True])
def test_errors_of_rotated_edges_are_those_of_the_axis_aligned_boxes(degrees, crosswise):
    axis_aligned = np.array([[0.0, 0, 100, 40], [5, -2, 110, 36]])
    centres = (
        (axis_aligned[:, :2] + axis_aligned[:, 2:])
        @ [0.5, 0.5j]
        * np.exp(-1j * np.deg2rad(degrees))
    )
    sizes = axis_aligned[:, 2:] - axis_aligned[:, :2]
    boxes = np.column_stack([centres.real, centres.imag, sizes, [degrees] * 2])
    if crosswise:
        boxes[1, 2:] = sizes[1, 1], sizes[1, 0], degrees + 90
    np.testing.assert_allclose(
        compute_edge_errors(boxes[:1], boxes[1:]), [[0.05, -0.05, 0.1, -0.1]]
    )


@pytest.mark.slow
def test_an_ensemble_scorer_is_one_that_fuse_takes(run_command, work_directory):
    """Both sources give their clutter high scores, which a fit learns to distrust."""
    for name in "a.npz", "b.npz":
        source = Candidates.load(name)
        is_clutter = np.isclose(source.boxes[:, 2:] - source.boxes[:, :2], 40, atol=0.02).all(1)
        replace(source, scores=source.scores + 0.4 * is_clutter).save(name)
    printed = run_command("fit", "a.npz", "b.npz", "--ensemble", "-a", "truth.json", "-o", "s.json")
    assert "Wrote the default scorer" not in printed
    run_command("merge", "a.npz", "b.npz", "-o", "fitted.json", "--scorer", "s.json")
    run_command("merge", "a.npz", "b.npz", "-o", "default.json")
    assert (work_directory / "fitted.json").read_text() != (
        work_directory / "default.json"
    ).read_text()


@pytest.mark.parametrize(
    ("default", "fitted", "advice"),
    [
        (0.5, 0.99, "does not beat the default"),
        (0.99, 0.5, "It beats the default"),
        (0.4, 0.65, "But it raises duplicates on a"),
    ],
)
def test_the_verdict_says_which_scorer_to_use(write_config, default, fitted, advice):
    methods = [
        {"use": "nms", "name": name, "options": {"iou_threshold": threshold}}
        for name, threshold in [(DEFAULT, default), (FITTED, fitted)]
    ]
    result = FitResult(None, compare(write_config(methods=methods)))
    assert advice in result.verdict
    assert result.is_better == advice.startswith("It beats")


@pytest.mark.slow
def test_fits_are_shared_between_runs_and_survive_a_resume(
    write_config, work_directory, monkeypatch
):
    fits = []

    def counted(method, datasets, seed):
        fits.append([dataset.ground_truth.image_ids.tolist() for dataset in datasets])
        return fit_method(method, datasets, seed)

    monkeypatch.setattr(scheduling, "fit_method", counted)
    config = write_config(
        detectors={"a": "a.npz", "b": "b.npz"},
        methods=[{"use": "mixnms", "fit": "all"}],
        test_images="id % 2 == 1",
    )
    first, resumed = (compare(config, Scheduler(cache=work_directory / "cache")) for _ in range(2))
    assert fits == [[list(range(100, 124, 2))] * 2]
    assert resumed.summary() == first.summary()


@pytest.mark.slow
def test_each_fold_is_scored_by_the_scorer_that_never_saw_it(
    write_config, ground_truth, monkeypatch
):
    seen_by = {}

    def recorded(method, datasets, seed):
        scorer = fit_method(method, datasets, seed)
        seen_by[id(scorer)] = set(datasets[0].ground_truth.image_ids.tolist())
        return scorer

    monkeypatch.setattr(scheduling, "fit_method", recorded)
    methods = [{"use": "mixnms", "fit": "all", "grid": {"alternatives": [True, False]}}]
    config = write_config(methods=methods, folds=2, fit_detectors={"other": "b.npz"})
    cell = compare(config).cells["mixnms, alternatives True"]["a"]
    run, image_ids = cell.run, ground_truth.image_ids.tolist()
    assert len(seen_by) == 2
    assert run.fit_on == ("other",)
    assert cell.metrics.images == len(image_ids)
    assert not any(each in seen_by[id(run.scorers[run.folds[each]])] for each in image_ids)

    image = Dataset.load(["a.npz"], ground_truth).select([max(image_ids, key=run.folds.get)])
    expected = merged_scores(image.sources[0], run.scorers[1])
    np.testing.assert_array_equal(run_detection(run, image, 10**6)[0].scores, expected)


@pytest.mark.slow
def test_a_fit_without_members_or_edge_errors_stays_finite(ground_truth):
    datasets = [
        Dataset.load([name], ground_truth).select(range(100, 124, 2)) for name in ("a.npz", "b.npz")
    ]
    scorer = fit_method(NmsRescorer(), datasets, seed=0)
    assert np.isfinite(merged_scores(datasets[0].sources[0], scorer)).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "truth.json"], "is also an input"),
        (["--ensemble"], "at least 2"),
        (["--test-images", "all"], "no annotated image is left to fit on"),
        (["--test-images", "0.001"], "no annotated image is held out"),
        (["--test-images", "30"], "(0, 1]"),
        (["-a", "."], "--photos and --data-yaml"),
    ],
)
def test_fit_fails_in_one_line(run_command, work_directory, arguments, cause):
    line = run_command("fit", "a.npz", "-a", "truth.json", "-o", "s.json", *arguments, fails=True)
    assert cause in line
    assert not (work_directory / "s.json").exists()


def test_tiled_candidates_cannot_be_fitted_on(ground_truth):
    candidates = Candidates.load("a.npz")
    with pytest.raises(ValueError, match="tiled"):
        fit(replace(candidates, tiles=candidates.boxes), ground_truth)


@pytest.mark.slow
def test_the_control_rescores_what_nms_keeps_and_moves_no_box(data_dir):
    annotations = Annotations.from_coco(data_dir / "coco/instances.json")
    dataset = Dataset.load([data_dir / "coco/candidates/yolox_nano.npz"], annotations)
    image_ids = dataset.ground_truth.image_ids.tolist()
    scorer = fit_method(NmsRescorer(0.7), [dataset.select(image_ids[1:30])], seed=0)
    images = list(dataset.sources[0].select(image_ids[:1]))
    rescored = NmsRescorer(0.7).build_postprocessor(scorer)(images, None)
    kept = Nms(0.7).build_postprocessor(None)(images, None)
    assert set(map(tuple, rescored.boxes)) <= set(map(tuple, kept.boxes))
    assert not np.allclose(rescored.scores[:10], kept.scores[:10])
