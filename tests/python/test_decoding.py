"""Image files, sound and damaged."""

import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from command import color_model, infer, measure, pixels_of
from conftest import ROOT
from PIL import Image, ImageOps

# Willem van Schaik's PngSuite, http://www.schaik.com/pngsuite/
PNGSUITE = Path(os.environ.get("CINFER_PNGSUITE", ROOT.parent / "shared/pngsuite"))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 51, 4), np.uint8))


def encode(name, mode="RGB", image=NOISE, **options):
    file = io.BytesIO()
    (image.convert("RGB").quantize(200) if mode == "P" else image.convert(mode)).save(file, name, **options)
    return file.getvalue()


def decode(folder, data):
    (folder / "image.jpg").write_bytes(data)  # whatever it holds
    return pixels_of(folder, folder / "image.jpg")


def png(width, height, data, depth=8, color=2, palette=b""):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = struct.pack(">IIBBBBB", width, height, depth, color, 0, 0, 0)
    colors = palette and chunk(b"PLTE", palette)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + colors + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def bmp(info, palette, rows):
    start = 14 + len(info) + len(palette)
    return b"BM" + struct.pack("<III", start + len(rows), 0, start) + info + palette + rows


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def jpeg_claiming(width, height, **options):
    data = encode("JPEG", **options)
    frame = data.index(b"\xff\xc2" if options else b"\xff\xc0")
    return patched(data, frame + 5, struct.pack(">HH", height, width))


SOUND = {
    **{f"PNG {mode}": encode("PNG", mode) for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]},
    **{f"JPEG {mode}": encode("JPEG", mode) for mode in ["L", "RGB", "CMYK"]},
    **{f"BMP {mode}": encode("BMP", mode) for mode in ["1", "L", "P", "RGB", "RGBA"]},
    **{f"TIFF {mode}": encode("TIFF", mode) for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]},
    **{f"TIFF {codec}": encode("TIFF", compression=codec) for codec in ["tiff_lzw", "packbits", "jpeg"]},
    "TIFF from a fax": encode("TIFF", "1", compression="group4"),
    "TIFF of two pages": encode("TIFF", save_all=True, append_images=[NOISE.rotate(9)]),
    "TIFF in tiles": tiff(np.asarray(NOISE)[..., :3], tile=(16, 32), compression="zlib", bigtiff=True),
    "TIFF in tiles of grey and alpha": tiff(np.asarray(NOISE)[..., :2], tile=(16, 32), extrasamples=["unassalpha"]),
    "TIFF in planes": tiff(np.asarray(NOISE).T[:3], photometric="rgb", planarconfig="separate", rowsperstrip=5),
    "TIFF with white at zero": tiff(np.asarray(NOISE)[..., 0], photometric="miniswhite"),
    "TIFF with premultiplied alpha": tiff(np.asarray(NOISE.convert("RGBa")), extrasamples=["assocalpha"]),
    "BMP from OS/2": bmp(struct.pack("<IHHHH", 12, 3, 1, 1, 4), bytes(range(48)), b"\x0f\xd0\0\0"),
    "BMP with a short palette": bmp(struct.pack("<IiiHH16xI4x", 40, 4, 1, 1, 8, 2), b"abc\0def\0", b"\0\1\2\xff"),
    "PNG with a short palette": png(4, 1, zlib.compress(b"\0\0\1\2\xff"), 8, 3, b"abcdef"),
    "PNG with spare data": png(1, 1, zlib.compress(b"\0abc\0def") + b"more"),
    "PNG with a transparent colour": encode("PNG", "P", transparency=3),
    "JPEG 4:4:4": encode("JPEG", subsampling=0),
    "JPEG 4:2:2": encode("JPEG", subsampling=1),
    "JPEG progressive": encode("JPEG", progressive=True),
    "JPEG with restarts": encode("JPEG", restart_marker_blocks=2),
    "JPEG with a thumbnail": encode("JPEG", exif=b"Exif\0\0" + encode("JPEG", image=NOISE.resize((8, 8)))),
    "JPEG with a trailer": encode("JPEG") + b"a video \xff\xd8\xff",
    "JPEG with stray bytes": encode("JPEG").replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "WebP lossy": encode("WEBP"),
    "WebP lossy with alpha": encode("WEBP", "RGBA"),
    "WebP lossless with alpha": encode("WEBP", "RGBA", lossless=True),
    "BMP from the top down": patched(encode("BMP"), 22, struct.pack("<i", -NOISE.height)),
    "GIF": encode("GIF", "P"),
    "GIF with a transparent colour": encode("GIF", "P", transparency=3),
    "GIF animated": encode("GIF", "P", save_all=True, append_images=[NOISE.rotate(9).convert("RGB")]),
    "PPM": encode("PPM"),
    "PGM": encode("PPM", "L"),
    "PGM of 4 bits, with a comment": b"P5 # 9 9\r\n4 1\n15\n\0\x01\x08\x0f",
}


@pytest.mark.parametrize("name", SOUND)
def test_pixels_equal_pillows(tmp_path, name):
    np.testing.assert_array_equal(decode(tmp_path, SOUND[name]), Image.open(io.BytesIO(SOUND[name])).convert("RGB"))


def test_16_bit_gray_keeps_its_high_byte(tmp_path):
    samples = struct.pack(">4H", 0, 255, 32768, 65535)
    for data in [png(4, 1, zlib.compress(b"\0" + samples), 16, 0), b"P5 4 1 65535\n" + samples]:
        assert decode(tmp_path, data)[0, :, 0].tolist() == [0, 0, 128, 255]


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"tile": (16, 16), "compression": "zlib", "predictor": 2}])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_microscopes_16_bit_tiff_keeps_its_high_bytes(tmp_path, channels, options):
    samples = np.random.default_rng(0).integers(0, 65536, (21, 27, channels), np.uint16)
    got = decode(tmp_path, tiff(samples.squeeze(), **options))
    np.testing.assert_array_equal(got, np.broadcast_to(samples >> 8, got.shape))


def test_a_tiff_for_print_is_within_a_level_of_pillows(tmp_path):
    data = encode("TIFF", "CMYK", Image.frombytes("CMYK", NOISE.size, NOISE.tobytes()))
    assert np.abs(decode(tmp_path, data) - Image.open(io.BytesIO(data)).convert("RGB")).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright(tmp_path, orientation):
    stored = NOISE.convert("RGB")
    data = tiff(np.asarray(stored), rowsperstrip=5, extratags=[(0x112, "H", 1, orientation)])
    stored.getexif()[0x112] = orientation
    np.testing.assert_array_equal(decode(tmp_path, data), ImageOps.exif_transpose(stored))


def test_a_png_with_any_byte_changed_is_refused(tmp_path):
    data = encode("PNG", "P", NOISE.resize((9, 7)), compress_level=0)
    (tmp_path / "changed").mkdir()
    for at in range(len(data) - 12):
        (tmp_path / f"changed/{at}.png").write_bytes(patched(data, at, bytes([data[at] ^ 0x10])))
    lines = infer(color_model(tmp_path), tmp_path / "changed", "--json", status=1).lines
    assert len(lines) == len(data) - 12 and [line["input"] for line in lines if "error" not in line] == []


def test_cyan_with_and_without_the_adobe_marker(tmp_path):
    marked = encode("JPEG", "CMYK", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), quality=100)
    start = marked.index(b"\xff\xee")
    for data in [marked, marked[:start] + marked[start + 16 :]]:
        assert decode(tmp_path, data)[0, 0].tolist() == [0, 255, 255]


@pytest.mark.skipif(not PNGSUITE.is_dir(), reason="set CINFER_PNGSUITE to a copy of PngSuite")
def test_pngsuite(tmp_path):
    paths = sorted(PNGSUITE.glob("[!x]*.png"))
    assert len(paths) >= 100
    for path in paths:
        image = Image.open(path)
        want = (np.asarray(image)[..., None] >> 8).repeat(3, 2) if image.mode == "I;16" else image.convert("RGB")
        np.testing.assert_array_equal(pixels_of(tmp_path, path), want, path.name)
    if broken := sorted(PNGSUITE.glob("x*.png")):
        assert all("error" in line for line in infer(color_model(tmp_path), *broken, "--json", status=1).lines)


@pytest.mark.parametrize(
    "name", ["JPEG RGB", "JPEG progressive", "PNG RGB", "WebP lossy", "TIFF RGB", "BMP RGB", "BMP P", "GIF", "PPM"]
)
def test_a_file_cut_anywhere_is_an_error(tmp_path, name):
    data = SOUND[name]
    (tmp_path / "cut").mkdir()
    lengths = [*range(80), *range(80, len(data) - 5, 97), len(data) - 5]
    for length in lengths:
        (tmp_path / f"cut/{length}.png").write_bytes(data[:length])
    lines = infer(color_model(tmp_path), tmp_path / "cut", "--json", status=1).lines
    assert len(lines) == len(set(lengths))
    assert all("error" in line for line in lines)
    assert all("truncated" in line["error"] for line in lines if int(Path(line["input"]).stem) >= 80)


def test_no_damage_crashes_the_command(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "damaged").mkdir()
    for number, sound in enumerate([*SOUND.values()] * 40):
        data = np.frombuffer(sound, np.uint8).copy()
        data[random.integers(0, min(len(data), random.choice([40, 700, 9999])), 3)] = random.integers(0, 256, 3)
        data.tofile(tmp_path / f"damaged/{number}.png")
    lines = infer(color_model(tmp_path), tmp_path / "damaged", "--json", status=1).lines
    assert len(lines) == 40 * len(SOUND)
    assert 0.1 < np.mean(["error" in line for line in lines]) < 0.9


REFUSED = {
    "empty": (b"", "the file is empty"),
    "a web page": (b"<!DOCTYPE html><title>404</title>", "not a JPEG, PNG"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "HEIC images are not supported"),
    "AVIF": (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf" + bytes(99), "AVIF images are not supported"),
    "TIFF of floats": (encode("TIFF", "F"), "32-bit floats"),
    "TIFF of signed samples": (tiff(np.zeros((4, 4), np.int16)), "16-bit signed integers"),
    "TIFF of many stains": (tiff(np.zeros((4, 4, 5), np.uint8), planarconfig="contig"), "5 channels are not colours"),
    "TIFF that claims more": (
        encode("TIFF", image=NOISE.resize((37, 37))).replace(b"%\0\0\0", b"\0>\0\0"),
        "can't hold",
    ),
    "TIFF with a hole": (patched(SOUND["TIFF tiff_lzw"], 99, b"\xff" * 99), "truncated or damaged"),
    "PNG with a wrong inner checksum": (png(1, 1, zlib.compress(b"\0abc")[:-4] + bytes(4)), "incorrect data check"),
    "PNG that lacks a row": (png(1, 2, zlib.compress(b"\0abc")), "too few pixels"),
    "animated WebP": (encode("WEBP", save_all=True, append_images=[NOISE.rotate(9)]), "animated WebP"),
    "plain PNM": (b"P2 1 1 255\n7\n", "only binary"),
    "JPEG cut and closed": (SOUND["JPEG RGB"][:900] + b"\xff\xd9", "premature end"),
    "JPEG past the limit": (jpeg_claiming(65000, 65000), "past the limit of 268435456 pixels"),
    "JPEG that claims more": (jpeg_claiming(16000, 16000), "can't hold 16000x16000"),
    "progressive JPEG that claims more": (jpeg_claiming(16000, 16000, progressive=True), "can't hold"),
    "PNG past the limit": (png(2**31 - 1, 2**31 - 1, b""), "past the limit"),
    "PNG of no size": (png(0, 5, b""), "has no pixels"),
    "PNG that claims more": (png(16000, 16000, zlib.compress(bytes(10**6))), "can't hold"),
    "PNG that holds more": (png(4, 4, zlib.compress(bytes(250 * 10**6), 1)), "more pixels than its header says"),
    "BMP that claims more": (patched(encode("BMP"), 18, struct.pack("<ii", 16000, 16000)), "can't hold"),
    "GIF that claims more": (patched(SOUND["GIF"], 6, struct.pack("<HH", 16000, 16000)), "can't hold"),
    "PPM that claims more": (b"P6 16000 16000 255\n" + bytes(99), "can't hold"),
    "WebP that claims more": (patched(SOUND["WebP lossy"], 26, struct.pack("<HH", 16000, 16000)), "WebP"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_are_clear_quick_and_small(tmp_path, name):
    data, message = REFUSED[name]
    (tmp_path / "photo.jpg").write_bytes(data)
    status, seconds, megabytes, errors = measure(color_model(tmp_path), tmp_path / "photo.jpg")
    assert status == 1 and seconds < 1 and megabytes < 200
    assert errors.startswith(f"infer: {tmp_path}/photo.jpg: ") and message in errors and "\n" not in errors


def test_a_large_file_that_is_no_image_is_not_read(tmp_path):
    with open(tmp_path / "film.jpg", "wb") as file:
        file.truncate(10**9)
    status, seconds, megabytes, errors = measure(color_model(tmp_path), tmp_path / "film.jpg")
    assert status == 1 and seconds < 1 and megabytes < 200 and "not a JPEG" in errors


def test_photos_of_200_megapixels_pass_one_at_a_time(tmp_path):
    Image.new("RGB", (16320, 12240), (10, 200, 30)).save(tmp_path / "large.jpg")
    model = color_model(tmp_path)
    status, _, megabytes, errors = measure(
        model, *[tmp_path / "large.jpg"] * 3, "--threads", 3, "--save", tmp_path / "y.npy"
    )
    assert status == 0, errors
    assert megabytes < 1100
    np.testing.assert_allclose(np.load(tmp_path / "y.npy") * 255, [[10, 200, 30]] * 3, atol=2)
