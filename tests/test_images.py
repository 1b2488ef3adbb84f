"""Image files as a viewer shows them, and interleaved documents from files to rows."""

import io
import json
import re
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import BYTES, documents, load, prepared, write
from PIL import Image, ImageCms, ImageOps

from k3jax.config import Data, PatchBudget
from k3jax.data.images import make_picture, open_image, shrunk_size
from k3jax.errors import UserError

MEDIA = BYTES.media
QUARTERS = np.kron([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.ones((16, 24, 1))).astype(np.uint8)
GREYS = np.arange(32 * 48).reshape(32, 48) % 251


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def pixels(picture):
    """By a loop, as [frames, height, width, 3]."""
    frames, rows, columns = picture.grid
    canvas = np.zeros((frames, 14 * rows, 14 * columns, 3), np.uint8)
    for frame, row, column in np.ndindex(picture.grid):
        canvas[frame, 14 * row : 14 * row + 14, 14 * column : 14 * column + 14] = np.moveaxis(
            picture.patches[frame, row, column], 0, -1
        )
    return canvas


def rotated(mistyped=False):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned: a viewer turns it clockwise
    exif[0x0131] = "abc"
    tags = exif.tobytes().replace(b"\x01\x31", b"\x01\x1a") if mistyped else exif  # a resolution, as text
    return saved(np.rot90(QUARTERS), "JPEG", exif=tags, quality=100, subsampling=0)


def with_swapped_primaries():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return saved(QUARTERS[..., ::-1], icc_profile=swapped)


SHOWN = {
    "grey": (saved(GREYS.astype(np.uint8)), np.dstack([GREYS] * 3)),
    "16-bit grey": (saved(GREYS.astype(np.uint16) * 257), np.dstack([GREYS] * 3)),
    "one bit": (saved(GREYS > 99), np.dstack([255 * (GREYS > 99)] * 3)),
    "palette": (saved(Image.fromarray(QUARTERS).quantize(4), "GIF"), QUARTERS),
    "CMYK": (saved(Image.fromarray(QUARTERS).convert("CMYK"), "JPEG", quality=100), QUARTERS),
    "rotated": (rotated(), QUARTERS),
    "rotated, with an odd tag": (rotated(mistyped=True), QUARTERS),
    "colour profile": (with_swapped_primaries(), QUARTERS),
    "useless profile": (saved(QUARTERS, icc_profile=b"not one"), QUARTERS),
    "WebP": (saved(QUARTERS, "WEBP", lossless=True), QUARTERS),
}


@pytest.mark.parametrize("name", SHOWN)
def test_an_image_loads_as_a_viewer_shows_it_and_is_padded_with_black(name):
    picture = make_picture([open_image(SHOWN[name][0])])
    assert (picture.size, picture.grid, picture.tokens) == ((48, 32), (1, 4, 4), 4)
    np.testing.assert_allclose(pixels(picture)[0], np.pad(SHOWN[name][1], [(0, 24), (0, 8), (0, 0)]), atol=2)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(QUARTERS, kind, exif=exif)
    np.testing.assert_array_equal(open_image(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_a_chessboard_laid_after_shrinking(mode):
    clear = Image.new("RGBA", (224, 224), (0, 0, 0, 0 if mode == "P" else 51)).convert(mode)
    board = np.array([[(255, 180)[(y // 8 + x // 8) % 2] for x in range(56)] for y in range(56)])
    shown = pixels(make_picture([open_image(saved(clear))], max_patches=16))[0]
    np.testing.assert_allclose(shown, np.dstack([board * (1 if mode == "P" else 0.8)] * 3), atol=1)


@pytest.mark.parametrize("seed", range(40))
def test_images_only_shrink_and_no_further_than_the_limits_ask(seed):
    rng = np.random.default_rng(seed)
    size, frames, budget = np.exp(rng.uniform(0, 9.6, 2)).astype(int), rng.integers(1, 5), rng.choice([16, 300, 65_536])

    def fits(size):
        sides = 2 * np.ceil(np.array(size) / 28)
        return sides.max() <= 512 and frames * sides.prod() <= budget and (frames == 1 or sides.prod() <= 16_384)

    shrunk = np.array(shrunk_size(tuple(size.tolist()), int(frames), int(budget)))
    assert fits(shrunk)
    assert (shrunk == size).all() if fits(size) else not fits(shrunk + 1 + shrunk.max() // 200)
    assert abs(shrunk - size * shrunk.max() / size.max()).max() <= 1.5


def noise(seed, width=30, height=60):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def spelled(width, height):
    pads = -(-width // 28) * -(-height // 28)
    return [MEDIA.begin, *f"image {width}x{height}".encode(), MEDIA.content, *[MEDIA.pad] * pads, MEDIA.end]


def test_each_layout_of_a_record_gives_the_same_document(tmp_path):
    still, *clip = saved(noise(0)), saved(noise(1, 20, 20)), saved(noise(2, 20, 20))
    names = ["img/é 0.PNG", "img/1.png", str(tmp_path / "img/2.png")]
    for name, content in zip(names, [still, *clip], strict=True):
        write(tmp_path / name, content)
    marked = {"text": "a<image>b<image>", "images": [names[0].replace("/", "\\"), names[1:]]}
    in_step = {"texts": ["a", None, "b", None], "images": [None, names[0], None, names[1:]]}
    structs = [[{"bytes": content, "path": "elsewhere.png"} for content in frames] for frames in ([still], clip)]
    pq.write_table(pa.table({"text": [marked["text"]], "images": [structs]}), tmp_path / "a.parquet")
    corpora = [
        prepared(write(tmp_path / "a.jsonl", json.dumps(marked).encode())),
        prepared(write(tmp_path / "b.jsonl", json.dumps(in_step).encode()), text_field="texts"),
        prepared(tmp_path / "a.parquet"),
    ]
    for corpus in corpora:
        assert documents(corpus) == [[*b"a", *spelled(30, 60), *b"b", *spelled(20, 20)]]
        assert corpus.manifest.fingerprint == corpora[0].manifest.fingerprint
        first, second = corpus.items(0, 0, 99)
        assert (first.start, first.picture.grid, second.start, second.picture.grid) == (14, (1, 6, 4), 35, (2, 2, 2))
        np.testing.assert_array_equal(pixels(second.picture)[:, :20, :20], [noise(1, 20, 20), noise(2, 20, 20)])

    pq.write_table(
        pa.table({"text": ["a cat", "a cat", "a cat"], "image": [still, clip[0], still]}), tmp_path / "b.parquet"
    )
    assert sorted(documents(prepared(tmp_path / "b.parquet"))) == [
        [*spelled(*size), *b"a cat"] for size in [(20, 20), (30, 60)]
    ]
    both = {"text": ["a cat", "a cat"], "images": [[still], None], "image": [None, clip[0]]}
    pq.write_table(pa.table(both), tmp_path / "c.parquet")
    assert documents(prepared(tmp_path / "c.parquet")) == documents(prepared(tmp_path / "b.parquet"))
    assert documents(prepared(tmp_path / "a.jsonl", image_field="")) == [list(marked["text"].encode())]


def test_rows_carry_the_pictures_of_their_placeholders_within_the_budget(tmp_path):
    sizes = {n: (28 * (1 + n % 5), 28 + n) for n in range(120)}  # the height tells which it is
    records = [{"text": f"{n}<image>{'word ' * (n % 9)}", "image": saved(noise(n, *size))} for n, size in sizes.items()]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=20)
    prepared(tmp_path / "a.parquet", out=tmp_path / "out", run_bytes=2**19, max_patches=120)
    pipeline, phases = load(Data(paths=(f"{tmp_path}/out",)), lengths=(32, 96))
    assert phases[0].stage.patches == PatchBudget(row=4 * 32 + 2 * 120, item=120, frames=1)
    strips = cut = 0
    for phase, number in ((phase, number) for phase in phases for number in range(40)):
        row = pipeline.training_row(phase, number)
        covered = np.zeros(len(row.tokens), bool)
        for start, picture in row.items:
            covered[max(start, 0) : start + picture.tokens] = True
            cut += start < 0
            height, n = picture.size[1], picture.size[1] - 28
            whole = make_picture([Image.fromarray(noise(n, *sizes[n]))])
            if picture.grid == whole.grid:
                np.testing.assert_array_equal(picture.patches, whole.patches)
            else:  # a cut inside the row: the same squares, for the tokens that are there
                squares = [np.hstack(np.vsplit(x[0], len(x[0]) // 28)) for x in (pixels(whole), pixels(picture))]
                assert any(
                    np.array_equal(squares[0][:, at:][:, : 28 * picture.tokens], squares[1])
                    for at in range(0, 28 * whole.tokens, 28)
                )
                strips += 1
                continue
            if start > 20 and row.segment_ids[start - 20] == row.segment_ids[start]:
                assert bytes(row.tokens[start - 1 - len(str(height)) : start - 1].tolist()) == str(height).encode()
        np.testing.assert_array_equal(row.tokens == MEDIA.pad, covered)
        assert not row.weights[row.targets == MEDIA.pad].any()
        assert sum(np.prod(picture.grid) for _, picture in row.items) <= phase.stage.patches.row
    assert cut > 5
    assert strips > 1


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"images": ["good.png", "lost.png"]}, r"has image 2 \(lost.png\), which is no file"),
        ({"images": ["cut.png"]}, r"has image 1 \(cut.png\), which is damaged"),
        ({"images": ["a.jsonl"]}, "has image 1 .* is damaged, or none of JPEG"),
        ({"images": ["large.png"]}, "has image 1 .* more than the limit of 134,217,728 pixels"),
        ({"images": ["huge.png"]}, "has image 1 .* more than the limit of 134,217,728 pixels"),
        ({"images": ["https://example.com/a.png"]}, "has image 1 .* is neither a path nor bytes"),
        ({"images": [["good.png", "small.png"]]}, "has image 1 .* frames of one size"),
        ({"images": ["good.png"], "text": "\ud83d"}, "is not UTF-8"),
        ({"images": [["good.png"] * 5]}, "has a clip of 5 frames"),
        ({"images": ["good.png"], "text": "<image><image>"}, "has 1 images, but 2 of <image>"),
        ({"images": ["good.png"], "text": [None, "a"]}, "has 2 texts and 1 images"),
    ],
)
def test_a_bad_image_is_named_with_its_record(tmp_path, record, message):
    good = saved(noise(0))
    files = {
        "good": good,
        "cut": good[:-500],
        "small": saved(noise(0, 9)),
        "large": png_header(12_000, 12_000),
        "huge": png_header(10**5, 10**5),
    }
    for name, content in files.items():
        write(tmp_path / f"{name}.png", content)
    path = write(tmp_path / "a.jsonl", b'{"text": "fine"}\n' + json.dumps({"text": "x"} | record).encode())
    with pytest.raises(UserError, match=f"{re.escape(str(path))}, line 2 {message}"):
        prepared(path)
