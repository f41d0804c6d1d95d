import copy
import io
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import mixnms
from mixnms.integrations.torchvision import get_postprocess_module
from tests.support.fake_device import FakeDevice, on_cpu, on_device
from tests.support.random_models import calibrate_batch_norms, load_image_batch

SIZE = {"min_size": 128, "max_size": 128}
RCNN = {"num_classes": 4, "rpn_post_nms_top_n_test": 30, **SIZE}
IMAGES = list(load_image_batch()[:2])


def build_backbone(**keywords):
    return resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, **keywords
    )


def build_pyramid_model(architecture):
    features = build_backbone(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
    model = architecture(features, num_classes=3, topk_candidates=40, **SIZE)
    torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.05)
    torch.nn.init.constant_(model.head.classification_head.cls_logits.bias, -1)
    if architecture is detection.FCOS:  # or most of its boxes have no area
        torch.nn.init.constant_(model.head.regression_head.bbox_reg.bias, 4)
    return model


def build_ssd():
    features = torch.nn.Conv2d(3, 8, 16, stride=16)
    features.out_channels = [8]
    anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.4, 0.6])
    return detection.ssd.SSD(features, anchors, (128, 128), num_classes=4, topk_candidates=40)


BUILDERS = {
    "retinanet": lambda: build_pyramid_model(detection.RetinaNet),
    "fcos": lambda: build_pyramid_model(detection.FCOS),
    "ssd": build_ssd,
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=4, topk_candidates=40
    ),
    "faster": lambda: detection.FasterRCNN(build_backbone(), **RCNN),
    "mask": lambda: detection.MaskRCNN(build_backbone(), **RCNN),
    "keypoint": lambda: detection.KeypointRCNN(build_backbone(), **RCNN),
}


def build_model(name, score_thresh=0.05, detections_per_img=20):
    torch.manual_seed(0)
    model = BUILDERS[name]()
    module = get_postprocess_module(model)
    module.score_thresh, module.detections_per_img = score_thresh, 1
    calibrate_batch_norms(model, IMAGES)
    module.detections_per_img = detections_per_img
    return model


@torch.no_grad()
def run_model(model):
    return model(IMAGES)


def disable_nms(model):
    model = copy.deepcopy(model)
    module = get_postprocess_module(model)
    module.nms_thresh, module.detections_per_img = 1.0, 10_000
    return model


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "ssdlite", "faster"])
def test_the_output_is_the_merge_of_what_torchvision_would_have_suppressed(name):
    model = build_model(name)
    candidates = run_model(disable_nms(model))
    assert mixnms.attach(model, iou_threshold=0.4) is model
    for actual, raw in zip(run_model(model), candidates, strict=True):
        unfiltered = mixnms.merge(raw["boxes"], raw["scores"], raw["labels"], iou_threshold=0.4)
        assert 0 < len(unfiltered.boxes) < len(raw["boxes"])
        best = (unfiltered.scores > 0.05).nonzero()[:20, 0]
        assert_close(actual["labels"], unfiltered.labels[best])
        assert_close(actual["scores"], unfiltered.scores[best], atol=1e-3, rtol=0)
        assert_close(actual["boxes"], unfiltered.boxes[best], atol=0.02, rtol=0)


def record_head_outputs(model):
    module, calls = get_postprocess_module(model), []
    stock = module.postprocess_detections
    module.postprocess_detections = lambda *inputs: calls.append(inputs) or stock(*inputs)
    run_model(model)
    del module.postprocess_detections
    return calls[0]


def repeat_batch(value, count):
    """Tensors of a head have the batch as their first axis, and lists have one item per image."""
    if isinstance(value, dict):
        return {
            name: tree_map(lambda x: repeat_batch(x, count), item) for name, item in value.items()
        }
    return torch.cat([value] * count) if isinstance(value, torch.Tensor) else value * count


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "faster"])
def test_synchronizations_on_a_device_do_not_depend_on_the_batch_size(name, monkeypatch):
    # torchvision's decoder calls `torch.tensor(..., device=)`, which bypasses the fake device.
    create = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda x, device="cpu", **k: create(x, **k).to(device))
    model = build_model(name)
    inputs = record_head_outputs(model)
    postprocess = get_postprocess_module(
        mixnms.attach(model, score_threshold={1: 0.2})
    ).postprocess_detections
    synchronization_counts = []
    for count in (1, 4):
        batch = [repeat_batch(value, count) for value in inputs]
        with FakeDevice() as device:
            actual = postprocess(*on_device(batch))
        assert_close(on_cpu(actual), postprocess(*batch))
        synchronization_counts.append(device.synchronizations)
    assert synchronization_counts[0] == synchronization_counts[1] <= 12


@pytest.mark.parametrize("name", ["fcos", "ssd", "faster"])
@pytest.mark.parametrize("field", ["boxes", "scores"])
def test_gradients_are_those_of_the_leaders_as_under_nms(name, field):
    model = build_model(name, detections_per_img=1)

    def compute_gradient():
        image = IMAGES[0].clone().requires_grad_()
        model([image])[0][field].sum().backward()
        return image.grad

    expected = compute_gradient()
    assert expected.any()
    mixnms.attach(model, scorer="leader", iterations=0)
    assert_close(compute_gradient(), expected)


def test_masks_follow_the_merged_boxes():
    model = build_model("mask", detections_per_img=3)
    stock, actual = run_model(model)[0], run_model(mixnms.attach(model, iou_threshold=0.3))[0]
    assert not torch.allclose(stock["boxes"], actual["boxes"])
    assert actual["masks"].shape == (3, 1, 128, 128)
    for box, mask in zip(actual["boxes"], actual["masks"], strict=True):
        rows, columns = torch.where(mask[0] > 0)
        extent = torch.stack([columns.min(), rows.min(), columns.max(), rows.max()])
        assert_close(extent.float(), box, atol=6, rtol=0)  # torchvision pads a mask a little


def test_keypoints_lie_in_the_merged_boxes():
    actual = run_model(
        mixnms.attach(build_model("keypoint", detections_per_img=2), iou_threshold=0.3)
    )[0]
    points, boxes = actual["keypoints"][..., :2], actual["boxes"][:, None]
    assert points.shape == (2, 17, 2)
    assert ((boxes[..., :2] <= points) & (points <= boxes[..., 2:] + 1)).all()


@pytest.mark.parametrize("name", ["retinanet", "ssd", "mask"])
def test_nothing_above_the_threshold_gives_empty_tensors(name):
    actual = run_model(mixnms.attach(build_model(name, score_thresh=1.0), candidate_threshold=1.0))[
        0
    ]
    assert actual["boxes"].shape == (0, 4)
    assert actual["labels"].dtype == torch.int64


def test_thresholds_are_read_at_every_call_and_weak_boxes_still_count():
    model = mixnms.attach(build_model("ssd", score_thresh=0.1, detections_per_img=1000))
    unfiltered = run_model(model)[0]
    model.score_thresh = unfiltered["scores"][5:7].mean().item()
    assert model.score_thresh > 0.1
    assert_close(run_model(model)[0]["boxes"], unfiltered["boxes"][:6])
    model.detections_per_img = 2
    assert len(run_model(model)[0]["boxes"]) == 2


def copy_by_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy_by_pickle])
@pytest.mark.parametrize("name", ["ssd", "faster"])
def test_a_copy_stays_attached_and_has_its_own_thresholds(name, duplicate):
    model = mixnms.attach(build_model(name))
    expected, clone = run_model(model), duplicate(model)
    get_postprocess_module(model).detections_per_img = 1
    assert_close(run_model(clone), expected)


def test_other_models_are_untouched_and_detach_undoes():
    model, other = build_model("ssd"), build_model("ssd")
    stock = run_model(model)
    mixnms.attach(mixnms.attach(model))
    assert not torch.equal(run_model(model)[0]["boxes"], stock[0]["boxes"])
    assert_close(run_model(other), stock)
    assert_close(run_model(mixnms.detach(mixnms.detach(model))), stock)


def test_proposals_training_and_the_state_dict_are_untouched():
    def collect_outputs(model):
        proposals = []
        model.rpn.register_forward_hook(lambda _, __, output: proposals.append(output[0]))
        run_model(model)
        torch.manual_seed(0)
        target = {"boxes": torch.tensor([[10.0, 10, 90, 90]]), "labels": torch.tensor([1])}
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 16
        return proposals, model.train()(IMAGES, [target, target]), model.state_dict()

    assert_close(
        collect_outputs(mixnms.attach(build_model("faster"))),
        collect_outputs(build_model("faster")),
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["ssd", "faster"])
def test_torchscript_is_rejected_since_it_would_run_nms(name):
    with pytest.raises(RuntimeError, match="detach"):
        torch.jit.script(mixnms.attach(BUILDERS[name]()))


@pytest.mark.parametrize("name", ["ssd", "faster"])
@pytest.mark.parametrize("where", ["subclass", "instance"])
def test_an_override_of_the_last_step_is_never_skipped(name, where):
    model = BUILDERS[name]()
    module = get_postprocess_module(model)
    if where == "subclass":
        module.__class__ = type("Own", (type(module),), {"postprocess_detections": lambda *_: []})
    else:
        module.postprocess_detections = lambda *_: []
    with pytest.raises(TypeError, match="its own postprocess_detections"):
        mixnms.attach(model)


@pytest.mark.slow
def test_attaching_does_not_import_ultralytics():
    program = (
        "import sys, mixnms; from torchvision.models import detection\n"
        "mixnms.attach(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None))\n"
        "assert 'ultralytics' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_bad_arguments_are_rejected_at_once():
    with pytest.raises(TypeError, match=r"RetinaNet.*got Linear"):
        mixnms.attach(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="radios"):
        mixnms.attach(build_ssd(), radios=1)
