"""From nothing to NMS against mixnms on COCO val2017: download, `mixnms dump`, `mixnms eval`.

    python scripts/coco_comparison.py                      # two small torchvision detectors
    python scripts/coco_comparison.py retinanet_resnet50_fpn yolo11n.pt --device cuda

The download is about 1 GB. --photos and --annotations use your own copy, or another data set, in
its place. Downloads and candidates are kept in --folder, so a second run only evaluates; use
another folder for other photos. `mixnms ablate CONFIG --data FOLDER/comparison.yaml` runs any
ablation on them.

The shipped scorer was fitted on other detectors' output for 1,443 of val2017's images, all with
even ids. `--test-images 'id % 2 == 1'` scores none of those.
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from ruamel.yaml import YAML
from torchvision.datasets.utils import download_and_extract_archive

DEFAULT_DETECTORS = ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"]
METHODS = ["nms", "gaussian_soft_nms_voting", "mixnms"]
SITE = "http://images.cocodataset.org"
ARCHIVES = {
    "zips/val2017.zip": "442b8da7639aecaf257c1dceb8ba8c80",
    "annotations/annotations_trainval2017.zip": "f4bbac642086de4f52a3fdda2de5fa2c",
}


def download(folder: Path) -> tuple[Path, Path]:
    """The photos and the annotations. An archive that is already whole is not fetched again."""
    for archive, md5 in ARCHIVES.items():
        download_and_extract_archive(f"{SITE}/{archive}", folder, md5=md5)
    return folder / "val2017", folder / "annotations/instances_val2017.json"


def mixnms(*arguments: object) -> None:
    if status := subprocess.call([sys.executable, "-m", "mixnms", *map(str, arguments)]):
        raise typer.Exit(status)


def main(
    detectors: Annotated[list[str] | None, typer.Argument(help="As `mixnms dump` takes.")] = None,
    folder: Annotated[Path, typer.Option(help="Where everything goes.")] = Path("data/coco"),
    photos: Annotated[Path | None, typer.Option(exists=True)] = None,
    annotations: Annotated[Path | None, typer.Option(exists=True)] = None,
    test_images: Annotated[str, typer.Option(help="all, or a rule: 'id % 2 == 1'.")] = "all",
    device: str = "cpu",
) -> None:
    if photos is None and annotations is None:
        photos, annotations = download(folder)
    if photos is None or annotations is None:
        raise typer.BadParameter("give both --photos and --annotations, or neither")

    files = {}
    for detector in detectors or DEFAULT_DETECTORS:
        name = Path(detector).name
        if name in files:
            raise typer.BadParameter(f"two detectors are called {name}: rename one")
        files[name] = f"{name}.npz"
        if not (folder / files[name]).exists():
            mixnms("dump", detector, photos, "-o", folder / files[name], "--device", device)

    config = {
        "annotations": str(annotations.resolve()),
        "photos": str(photos.resolve()),
        "test_images": test_images,
        "detectors": files,
        "methods": [{"use": method} for method in METHODS],
    }
    YAML().dump(config, folder / "comparison.yaml")
    mixnms("eval", folder / "comparison.yaml", "-o", folder / "comparison.json")


if __name__ == "__main__":
    typer.run(main)
