import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from mixnms import sample
from mixnms.evaluation.files.image_files import read_image_size, read_photo

COLOUR = np.asarray(Image.open(sample.DIRECTORY / "cat.jpg").resize((60, 40)))
GREY = COLOUR[..., 1]


@pytest.mark.parametrize(
    ("pixels", "name", "dtype", "white"),
    [
        (GREY, "16 bits.png", np.uint16, 65535),
        (COLOUR, "16 bits.png", np.uint16, 65535),
        (GREY, "16 bits.tif", np.uint16, 65535),
        (COLOUR, "16 bits.tif", np.uint16, 65535),
        (GREY, "12 bits in 16.png", np.uint16, 4095),
        (GREY, "8 bits in 16.png", np.uint16, 255),
        (GREY, "floats.tif", np.float32, 1),
        (COLOUR, "floats.tif", np.float32, 1),
        (COLOUR, "floats to 255.tif", np.float32, 255),
    ],
)
def test_a_high_bit_depth_image_reads_as_the_8_bit_one(tmp_path, pixels, name, dtype, white):
    converted = (pixels * (white / 255)).astype(dtype)
    cv2.imwrite(str(tmp_path / name), converted if converted.ndim == 2 else converted[..., ::-1])
    expected = np.asarray(Image.fromarray(pixels).convert("RGB"), int)
    assert np.abs(np.asarray(read_photo(tmp_path / name)) - expected).max() <= 1
    assert read_image_size(tmp_path / name) == (60, 40)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_the_size_is_that_of_the_oriented_image(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"image{suffix}"
    exif[0x0112] = 6
    Image.fromarray(COLOUR).save(path, exif=exif)
    assert read_image_size(path) == read_photo(path).size == (40, 60)


def test_values_that_are_not_intensities_are_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "heights.tif", GREY.astype(np.float32) - 9999)
    with pytest.raises(ValueError, match=r"heights\.tif: has values from -9"):
        read_photo(tmp_path / "heights.tif")


def test_a_huge_image_gives_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    Image.new("1", (50, 50)).save(tmp_path / "huge.png")
    with pytest.raises(
        ValueError, match=r"huge\.png: has more than .* pixels; split it into tiles"
    ):
        read_photo(tmp_path / "huge.png")
