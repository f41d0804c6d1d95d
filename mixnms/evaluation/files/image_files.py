"""Find image files, and read them as a detector does: in 8-bit RGB, with EXIF rotation applied."""

import glob
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from mixnms.evaluation.files.access import prefix_errors
from mixnms.saving import PathLike

_TIFF_SUFFIXES, _HEIF_SUFFIXES = (".tif", ".tiff"), (".heic", ".heif")
_OTHER_SUFFIXES = ".avif", ".bmp", ".dng", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".webp"
IMAGE_SUFFIXES = sorted(_TIFF_SUFFIXES + _HEIF_SUFFIXES + _OTHER_SUFFIXES)
"""Those that Ultralytics reads."""
_WHITE_LEVELS = (1, 255, 4095, 65535)  # of floats, and of 8, 12 and 16 bits


def find_photos(folder: PathLike, subfolders: bool = False) -> list[Path]:
    """The image files in a directory, sorted, without hidden files such as macOS's `._*`."""
    if not Path(folder).is_dir():
        raise ValueError(f"{folder}: is not a directory of images")
    # Unlike Path.glob, this follows symbolic links and skips hidden names.
    names = glob.glob("**/*" if subfolders else "*", root_dir=folder, recursive=True)  # noqa: PTH207
    return filter_image_paths(sorted(Path(folder, name) for name in names), folder)


def filter_image_paths(paths: Iterable[Path], source: PathLike) -> list[Path]:
    """The paths with one of `IMAGE_SUFFIXES`. Images in other formats give a warning."""
    known_suffixes, suffixes = Image.registered_extensions(), ", ".join(IMAGE_SUFFIXES)
    supported, unsupported = [], []
    for path in paths:
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir():
            supported.append(path)
        elif path.suffix.lower() in known_suffixes and path.is_file():
            unsupported.append(path)
    if not supported:
        raise ValueError(f"{source}: contains no images ({suffixes})")
    if unsupported:
        message = f"skipped {len(unsupported)} files whose suffix is none of {suffixes}"
        warnings.warn(f"{source}: {message}, such as {unsupported[0].name}", stacklevel=2)
    return supported


def read_photo(path: PathLike) -> Image.Image:
    """The image in 8-bit RGB, rotated as its EXIF orientation specifies."""
    with _open_image(Path(path)) as image:
        if isinstance(image, tifffile.TiffPage):
            if image.samplesperpixel > 4:
                raise ValueError(f"has {image.samplesperpixel} channels; save it as RGB or grey")
            pixels = image.asarray()
            is_planar = image.axes.startswith("S")
            return _scale_to_8_bits(np.moveaxis(pixels, 0, -1) if is_planar else pixels)
        oriented = ImageOps.exif_transpose(image)
        if oriented.mode.startswith("I"):  # `convert` would clip these values at 255
            return _scale_to_8_bits(np.asarray(oriented))
        return oriented.convert("RGB")


def read_image_size(path: PathLike) -> tuple[int, int]:
    """The (width, height) of the image that `read_photo` returns."""
    with _open_image(Path(path)) as image:
        if isinstance(image, tifffile.TiffPage):
            return image.imagewidth, image.imagelength
        # Pillow has already applied the orientation to a TIFF's size.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        is_transposed = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width) if is_transposed else image.size


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image | tifffile.TiffPage]:
    """Yield a `TiffPage` for a TIFF of floats, which Pillow cannot open in colour."""
    with prefix_errors(path, OSError, SyntaxError):  # Pillow raises both for corrupt files
        if not path.stat().st_size:
            raise ValueError("is empty (0 bytes)")
        if path.suffix.lower() in _HEIF_SUFFIXES:
            import_module("pillow_heif").register_heif_opener()
        if path.suffix.lower() in _TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                if np.dtype(tiff.pages.first.dtype).kind == "f":
                    yield tiff.pages.first
                    return
        try:
            with Image.open(path) as image:
                yield image
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise ValueError(f"has more than {limit:,} pixels; split it into tiles") from error


def _scale_to_8_bits(pixels: np.ndarray) -> Image.Image:
    """Scale by the lowest white level that bounds all values, with 10% of margin for ringing."""
    low, high = pixels.min(), pixels.max()
    for white in _WHITE_LEVELS:
        if -0.1 * white <= low and high <= 1.1 * white:
            scaled = (pixels * (255 / white)).round().clip(0, 255).astype(np.uint8)
            return Image.fromarray(scaled).convert("RGB")
    raise ValueError(f"has values from {low:g} to {high:g}; save it with 8 or 16 bits")
