"""Images of every kind become what a person sees in them."""

import io

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from fsaf import UserError
from fsaf.data import from_pillow, read_image

PHOTO = cv2.resize(
    np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8), (320, 240)
)
JPEG = cv2.imencode(".jpg", PHOTO)[1].tobytes()


@pytest.mark.parametrize("suffix", ["gif", "avif", "heic", "webp", "jp2", "ppm", "bmp", "jpg"])
def test_each_format_gives_the_same_colours(tmp_path, suffix):
    image, file = Image.fromarray(PHOTO[..., ::-1]), tmp_path / f"a.{suffix}"
    (pillow_heif.from_pillow(image) if suffix == "heic" else image).save(file)
    assert np.abs(read_image(file).astype(int) - PHOTO).mean() < 7


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_each_orientation_is_turned_as_pillow_turns_it(tmp_path, suffix, orientation):
    image = Image.fromarray(PHOTO[::40, ::40])
    image.getexif()[274] = orientation
    image.save(file := tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(image))[..., ::-1].tolist()
    assert read_image(file).tolist() == expected == from_pillow(Image.open(file)).tolist()


@pytest.mark.parametrize(
    ("kind", "levels", "expected"),
    [
        (np.uint16, (0, 819, 4095), (0, 51, 255)),
        (np.uint16, (29_500, 29_600, 30_000), (0, 51, 255)),
        (np.uint16, (2571, 25_701, 51_401), (10, 100, 200)),
        (np.uint16, (2570, 2827, 3084), (10, 11, 12)),
        (np.float32, (-10, 0, 40), (0, 51, 255)),
        (np.float32, (0.2, 0.4, 0.8), (51, 102, 204)),
    ],
    ids=["12 bits", "thermal", "16 bits", "8 bits widened", "degrees", "shares"],
)
def test_deep_pixels_keep_their_contrast(tmp_path, kind, levels, expected):
    grey = np.repeat(np.array([levels] * 6, kind), 4, axis=1)
    for name, pixels in {"grey.tif": grey, "colour.png": np.dstack([grey] * 3)}.items():
        if kind == np.uint16 or name == "grey.tif":
            cv2.imwrite(str(tmp_path / name), pixels)
            assert read_image(tmp_path / name)[0, ::4].tolist() == [[x] * 3 for x in expected]


def test_a_dead_pixel_does_not_flatten_a_thermal_image(tmp_path):
    pixels = np.repeat(np.array([[7000, 7100]] * 9, np.uint16), 9, axis=1)
    pixels[4, 4] = 65_535
    cv2.imwrite(str(tmp_path / "a.png"), pixels)
    assert read_image(tmp_path / "a.png")[0, ::9, 0].tolist() == [0, 255]


@pytest.mark.parametrize(("ink", "seen"), [(0, [0, 127, 255]), (255, [255, 128, 0])])
@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif")])
def test_ink_shows_against_a_transparent_background(tmp_path, mode, suffix, ink, seen):
    image = Image.fromarray(np.array([[[ink] * 3 + [x] for x in (255, 128, 0)]], np.uint8))
    image.convert(mode).save(file := tmp_path / f"a.{suffix}")
    assert read_image(file)[0, :, 0].tolist() == seen == from_pillow(image)[0, :, 0].tolist()


def test_a_cmyk_jpeg_keeps_its_colours(tmp_path):
    Image.fromarray(PHOTO[..., ::-1]).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - PHOTO).mean() < 3


@pytest.mark.parametrize("start", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("filler", [b"\0", b"\xff", b""], ids=["zeros", "ones", "a gap"])
def test_a_jpeg_that_is_damaged_in_the_middle_is_refused(tmp_path, filler, start):
    middle = int(start * len(JPEG))
    (tmp_path / "a.jpg").write_bytes(JPEG[:middle] + filler * 2048 + JPEG[middle + 2048 :])
    with pytest.raises(UserError, match=r"a\.jpg is not an image, or is damaged"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    "data",
    [
        JPEG + b"a phone's video",
        JPEG[:-2] + bytes(500) + JPEG[-2:],
        JPEG[:-2] + b"spare bytes" + JPEG[-2:],
        JPEG.replace(b"\xff\xdb", b"\1\2\xff\xdb", 1),
        JPEG.replace(b"JFIF\0\1", b"JFIF\0\7"),
    ],
    ids=["a trailer", "padding", "spare bytes", "a gap in the header", "an odd version"],
)
def test_a_cameras_quirks_are_no_damage(tmp_path, data):
    (tmp_path / "a.jpg").write_bytes(data)
    expected = np.asarray(Image.open(io.BytesIO(JPEG)))[..., ::-1]
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - expected).max() <= 1
