"""`mixnms dump`."""

from pathlib import Path
from typing import Annotated

import typer

LayoutOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The head layout of an ONNX model without metadata: yolov8, yolov5 (also for v6 and "
        "v7), yolox or nms-free.",
        show_default="detected",
    ),
]


def dump(
    detector: Annotated[
        str,
        typer.Argument(
            help="A torchvision detector's name, an ONNX file or an Ultralytics model file."
        ),
    ],
    photos: Annotated[Path, typer.Argument(help="A directory of images.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    score_cut: Annotated[float, typer.Option(help="Keep boxes above this score.")] = 0.001,
    max_candidates: Annotated[int, typer.Option(help="Keep this many boxes per image.")] = 1000,
    device: Annotated[str, typer.Option(help="Where a PyTorch model runs.")] = "cpu",
    layout: LayoutOption = None,
) -> None:
    """Run a detector over a directory of images and save its boxes from before NMS."""
    from mixnms import detectors
    from mixnms.saving import check_output_path

    inputs = [Path(detector), *detectors.find_photos(photos)]
    check_output_path(output, inputs)
    if output.suffix != ".npz":
        raise ValueError(f"{output}: a candidates file's name ends in .npz")
    candidates = detectors.dump(
        detectors.load_detector(detector, device, layout),
        photos,
        score_cut=score_cut,
        max_candidates=max_candidates,
        progress=True,
    )
    candidates.save(output, inputs)
    typer.echo(f"Wrote {len(candidates.scores):,} boxes of {len(candidates):,} images to {output}")
