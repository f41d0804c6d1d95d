"""`mixnms export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mixnms.cli.common import SetOption, parse_options, parse_value
from mixnms.cli.dump import LayoutOption


def export(
    model: Annotated[Path, typer.Argument(help="A YOLO model in ONNX, without NMS.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX model to write.")],
    score_threshold: Annotated[
        str,
        typer.Option(
            metavar="SCORE", help="Keep merged boxes above this score, or by label: '{0: 0.5}'."
        ),
    ] = "0.25",
    candidate_threshold: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Merge the boxes above this score.",
            show_default="the score threshold, at most 0.1",
        ),
    ] = None,
    max_detections: Annotated[int, typer.Option(min=1, help="The rows of the output.")] = 300,
    max_candidates: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Merge only this many boxes per image, with fixed shapes for OpenCV, TensorRT "
            "and NPUs.",
            show_default="all",
        ),
    ] = None,
    multi_label: Annotated[
        bool, typer.Option(help="Take every class of an anchor, as validation does.")
    ] = False,
    runtime_thresholds: Annotated[
        bool,
        typer.Option(
            "--runtime-thresholds",
            help="Add an input score_threshold, with one value for all classes or one for each.",
        ),
    ] = False,
    std: Annotated[
        bool, typer.Option("--std", help="Add an output std with each edge's standard deviation.")
    ] = False,
    scorer: Annotated[
        str | None, typer.Option(help="A file from mixnms fit, or leader.", show_default="default")
    ] = None,
    settings: SetOption = None,
    layout: LayoutOption = None,
    class_count: Annotated[
        int | None, typer.Option(min=1, help="Of an NMS-free model without class names.")
    ] = None,
) -> None:
    """Append mixnms to an ONNX detector, so that the model gives finished detections."""
    import onnx

    from mixnms.evaluation.files.access import prefix_errors
    from mixnms.export import Postprocess, append_postprocess
    from mixnms.export.inspection import load_model
    from mixnms.saving import check_output_path, write_atomically

    options: dict[str, Any] = parse_options(settings) | ({"scorer": scorer} if scorer else {})
    thresholds = parse_value(score_threshold, "--score-threshold")
    with prefix_errors("the options", TypeError):
        Postprocess(score_threshold=thresholds, **options)
    protected = [model, *filter(None, [options.get("scorer")])]
    check_output_path(output, protected)
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"{output}: the output is an ONNX model, so its name must end in .onnx")
    with prefix_errors(model):
        merged = append_postprocess(
            load_model(model),
            layout=layout,
            class_count=class_count,
            runtime_thresholds=runtime_thresholds,
            std=std,
            score_threshold=thresholds,
            candidate_threshold=candidate_threshold,
            max_detections=max_detections,
            max_candidates=max_candidates,
            multi_label=multi_label,
            **options,
        )
    with write_atomically(output, protected) as temporary_path:
        onnx.save(merged, temporary_path, format="protobuf")
    typer.echo(f"Wrote {output}, whose output {merged.graph.output[0].name!r} holds the detections")
