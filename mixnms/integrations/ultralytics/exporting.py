"""`model.export` of an attached model."""

from __future__ import annotations

from typing import Any

from ultralytics.engine.model import Model
from ultralytics.utils import DEFAULT_CFG_DICT, LOGGER

from mixnms import Settings
from mixnms.conversion.thresholds import ThresholdOptions
from mixnms.export.append import DEFAULT_THRESHOLD, append_postprocess
from mixnms.integrations.ultralytics.heads import convert_nms_options


def export_model(
    model: Model,
    thresholds: ThresholdOptions,
    settings: Settings,
    max_candidates: int | None = None,
    **kwargs: Any,
) -> str:
    """Export as Ultralytics does, but with `nms=True` embed mixnms's graph in place of NMS."""
    requested = {**DEFAULT_CFG_DICT, **model.overrides, **kwargs}
    if not requested["nms"]:
        if max_candidates is not None:
            raise ValueError("max_candidates limits the embedded graph, so it needs nms=True")
        LOGGER.info("mixnms: without nms=True the file has no merging; attach the loaded model")
        return type(model).export(model, **kwargs)
    if requested["format"].lower() != "onnx":
        raise ValueError(
            f"nms=True would embed NMS in the {requested['format']} export, and only ONNX can "
            "embed mixnms: omit nms, export to ONNX, or call mixnms.detach(model) first"
        )

    exporters: list[Any] = []
    model.add_callback("on_export_start", exporters.append)
    try:
        path = type(model).export(model, **kwargs | {"nms": DEFAULT_CFG_DICT["nms"]})
    finally:
        model.callbacks["on_export_start"].remove(exporters.append)

    import onnx  # the export has installed it, if it was missing

    args = exporters[0].args  # with the defaults that the exporter resolved
    conf = DEFAULT_THRESHOLD if args.conf is None else args.conf
    try:
        merged = append_postprocess(
            onnx.load(path),
            score_threshold=thresholds.resolve_score_threshold(conf, model.names),
            candidate_threshold=thresholds.resolve_candidate_threshold(conf),
            max_detections=args.max_det,
            max_candidates=max_candidates,
            opset=requested["opset"],
            settings=settings,
            **convert_nms_options(args.iou, args.agnostic_nms),
        )
    except ValueError as error:
        raise ValueError(f"cannot embed mixnms, so {path} has the network only: {error}") from error
    onnx.save(merged, path)
    return path
