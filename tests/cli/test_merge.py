import json
from dataclasses import replace

import numpy as np
import pytest

import mixnms
from mixnms.evaluation import Candidates, evaluate, load_results, save_results


def assert_same(written, expected):
    np.testing.assert_allclose(written.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(written.scores, expected.scores, atol=1e-5)
    np.testing.assert_array_equal(written.labels, expected.labels)


@pytest.mark.parametrize("name", ["a.npz", "a.json"])
def test_merge_writes_what_the_function_gives(run_command, candidates, name):
    save_results(candidates, "a.json")
    limits = ["--score-threshold", 0.2, "--max-detections", 6]
    run_command("merge", name, "-o", "out.json", *limits, "--set", "radius=5e-1")
    for written, image in zip(load_results("out.json"), candidates, strict=True):
        options = {"score_threshold": 0.2, "max_detections": 6, "radius": 0.5}
        assert_same(written, mixnms.merge(image.boxes, image.scores, image.labels, **options))


def test_merge_fuses_several_inputs_and_results_may_lack_an_image(run_command, candidates):
    other = Candidates.load("b.npz").select(range(123, 100, -1))
    save_results(other, "b.json")
    run_command("merge", "a.npz", "b.json", "-o", "out.json", "--weight", 2, "--weight", 1)
    image_ids = candidates.image_ids.tolist()
    written = load_results("out.json").select(image_ids)
    for actual, *pair in zip(written, candidates, other.with_images(image_ids), strict=True):
        columns = (
            [getattr(image, name) for image in pair] for name in ("boxes", "scores", "labels")
        )
        assert_same(actual, mixnms.fuse(*columns, weights=[2, 1]))


def test_merge_passes_the_tiles(run_command, work_directory):
    box, fragment = [90, 0, 130, 20], [90, 0, 100, 20]
    tiles = [[80, 0, 200, 50], [0, 0, 100, 50]]
    Candidates.from_images([[box, fragment]], [[0.9, 0.9]], [[1, 1]], tiles=[tiles]).save("t.npz")
    run_command("merge", "t.npz", "-o", "out.json", "--score-threshold", 0.25)
    np.testing.assert_allclose(load_results("out.json").boxes, [box], atol=0.5)


def test_merge_gives_a_dump_the_ids_of_the_annotations(run_command, candidates, ground_truth):
    replace(
        candidates,
        image_ids=np.arange(24),
        labels=candidates.labels + 1,
        file_names=ground_truth.file_names,
        class_names={label + 1: name for label, name in ground_truth.class_names.items()},
    ).save("dump.npz")
    run_command("merge", "dump.npz", "-o", "dump.json", "--annotations", "truth.json")
    run_command("merge", "a.npz", "-o", "a.json")
    assert evaluate("dump.json", ground_truth) == evaluate("a.json", ground_truth)


def test_merge_of_no_results_is_no_results(run_command, work_directory):
    (work_directory / "none.json").write_text("[]")
    run_command("merge", "none.json", "-o", "out.json")
    assert json.loads((work_directory / "out.json").read_text()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.json"], "gone.json: No such file"),
        (["a.npz", "-o", "a.npz"], "a.npz: is also an input"),
        (["a.npz", "--set", "radious=1"], "radious"),
        (["a.npz", "--set", "radius"], "NAME=VALUE"),
        (["a.npz", "--scorer", "truth.json"], "truth.json"),
        (["a.npz", "b.npz", "--weight", 1], "one weight for each"),
        (["a.npz", "half.npz"], "half.npz: lists 12 of the ensemble's 24 images"),
        (["dogs.npz", "cats.npz"], "label 1 is 'cat' in cats.npz and 'dog' in dogs.npz"),
        (["logits.npz"], "logits.npz, image 100: "),
    ],
)
def test_invalid_inputs_give_one_line(run_command, candidates, work_directory, arguments, cause):
    candidates.select(range(100, 112)).save("half.npz")
    replace(candidates, class_names={1: "dog"}).save("dogs.npz")
    replace(candidates, class_names={1: "cat"}).save("cats.npz")
    replace(candidates, scores=candidates.scores - 1).save("logits.npz")
    assert cause in run_command("merge", "-o", "out.json", *arguments, fails=True)
    assert not (work_directory / "out.json").exists()


@pytest.fixture
def shirts(work_directory):
    """A person in two classes of shirt, and a lower-scoring person inside the first."""
    boxes = [[100, 50, 200, 250], [102, 70, 198, 230], [103, 71, 199, 231], [110, 60, 140, 240]]
    names = {0: "person", 1: "polo", 2: "T_shirt"}
    Candidates.from_images(
        [boxes], [[0.9, 0.85, 0.8, 0.6]], [[0, 1, 2, 0]], class_names=names
    ).save("shirts.npz")


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        ([], [0, 0, 1, 2]),
        (["--set", "nested=merge"], [0, 1, 2]),
        (["--set", "class_groups=[[1, 2]]"], [0, 0, 1]),
        (["--set", "class_groups=[[polo, t shirt]]"], [0, 0, 1]),
        (["--score-threshold", "{polo: 0.99, 2: 0.1}"], [0, 0, 2]),
        (["--score-threshold", '{"0": 0.99}'], [1, 2]),
        (["--score-threshold", "[0.1, 0.1, 0.99]"], [0, 0, 1]),
    ],
)
def test_merge_takes_options_by_class(shirts, run_command, arguments, labels):
    run_command("merge", "shirts.npz", "-o", "out.json", "--set", "scorer=leader", *arguments)
    assert sorted(load_results("out.json").above(0.25).labels.tolist()) == labels


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--score-threshold", "25"], "<= 1"),
        (["--score-threshold", "0,25"], "score_threshold"),
        (["--score-threshold", "{polo: 0.5"], "--score-threshold"),
        (["--score-threshold", "{shirt: 0.5}"], "'shirt', which is no class"),
        (["--score-threshold", "[0.5]"], "has 1 entries"),
        (["--set", "class_groups=[[1, 3]]"], "3, which is no class"),
        (["--set", "class_groups=[1, 2]"], "class_groups"),
        (["--set", "class_groups=[[1, 2], [polo, 0]]"], "each label once"),
        (["--set", "nested=true"], "nested"),
    ],
)
def test_an_invalid_option_by_class_gives_one_line(shirts, run_command, arguments, cause):
    assert cause in run_command("merge", "shirts.npz", "-o", "out.json", *arguments, fails=True)


@pytest.mark.filterwarnings("ignore:.*has no class named")
@pytest.mark.parametrize("arguments", [[], ["--annotations", "truth.json"]])
def test_a_model_has_no_vote_on_classes_that_it_does_not_know(
    work_directory, run_command, arguments
):
    for label, name in [(1, "person"), (7, "dog")]:
        names = {label: name, 3: "traffic light"}
        actual = Candidates.from_images(
            [[[0, 0, 50, 50]]], [[0.95]], [[label]], [100], class_names=names
        )
        actual.save(f"{name}.npz")
    coco = json.loads((work_directory / "truth.json").read_text())
    coco["annotations"][1]["category_id"] = 7
    (work_directory / "truth.json").write_text(json.dumps(coco))
    run_command("merge", "person.npz", "dog.npz", "-o", "out.json", *arguments)
    assert load_results("out.json").scores.tolist() == pytest.approx([0.95, 0.95], abs=0.01)
