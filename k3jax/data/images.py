"""From an image file to the patches that the vision tower reads, and to its place in a text."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import ExifTags, Image, ImageCms

from k3jax.config.data import MAX_PATCHES
from k3jax.tokenizers import Tokenizer

PATCH, MERGE = 14, 2  # pixels on a patch's side, and patches on a token's
MAX_FRAME_PATCHES, MAX_SIDE_PATCHES, MAX_FRAMES = 16_384, 512, 4
MAX_PIXELS = 2**27  # of a file
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # none of them starts another program
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
UPRIGHT = {orientation: Image.Transpose[turn] for orientation, turn in enumerate(_TURNS, start=2)}  # by EXIF's number
CHESS_SQUARE, CHESS_SHADES = 8, (255, 180)


class ImageError(ValueError):
    """Says what is wrong with an image. The caller knows which one it is."""


class Picture(NamedTuple):
    """An image, or a clip of two to four frames."""

    patches: UInt8[np.ndarray, "frames rows columns 3 14 14"]
    size: tuple[int, int]  # width and height in pixels, before it was shrunk

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.patches.shape[0], self.patches.shape[1], self.patches.shape[2]

    @property
    def tokens(self) -> int:
        return self.grid[1] * self.grid[2] // MERGE**2

    def strip(self, start: int, stop: int) -> "Picture":
        """The patches of those tokens alone, side by side."""
        frames, rows, _ = self.grid
        by_token = self.patches.reshape(frames, rows // MERGE, MERGE, -1, 3, PATCH, PATCH).swapaxes(1, 2)
        in_line = by_token.reshape(frames, MERGE, -1, 3, PATCH, PATCH)
        return Picture(in_line[:, :, MERGE * start : MERGE * stop], self.size)


def open_image(content: bytes) -> Image.Image:
    """As a viewer shows it. Of an animation, the first frame."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of a size below our own limit, or of odd metadata
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return as_shown(image)
    except Image.DecompressionBombError:
        raise ImageError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"is damaged, or none of {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ImageError(f"is damaged ({error})") from None


def make_picture(frames: Sequence[Image.Image], max_patches: int = MAX_PATCHES) -> Picture:
    """From RGB or RGBA frames of one size. `max_patches` counts all of them."""
    sizes = {frame.size for frame in frames}
    if len(sizes) != 1 or len(frames) > MAX_FRAMES:
        raise ImageError(f"should have 1 to {MAX_FRAMES} frames of one size (got {len(frames)} of {sorted(sizes)})")
    width, height = shrunk_size(frames[0].size, len(frames), max_patches)
    rows, columns = _patches_along(height), _patches_along(width)
    pixels = np.zeros((len(frames), rows * PATCH, columns * PATCH, 3), np.uint8)
    for canvas, frame in zip(pixels, frames, strict=True):
        canvas[:height, :width] = _over_chessboard(frame.resize((width, height), Image.Resampling.BICUBIC))
    patches = pixels.reshape(len(frames), rows, PATCH, columns, PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
    return Picture(np.ascontiguousarray(patches), frames[0].size)


def spell(picture: Picture, tokenizer: Tokenizer) -> tuple[Int[np.ndarray, " T"], int]:
    """The tokens that stand for a picture in a text, and where its placeholders start among them."""
    media, caption = tokenizer.media, _caption(tokenizer, *picture.size)
    tokens = [media.begin, *caption, media.content, *[media.pad] * picture.tokens, media.end]
    return np.array(tokens, np.int32), len(caption) + 2


def shrunk_size(size: tuple[int, int], frames: int, max_patches: int) -> tuple[int, int]:
    """With the same aspect ratio, and within every limit once it is padded."""
    limit = max(min(max_patches // frames, MAX_PATCHES if frames == 1 else MAX_FRAME_PATCHES), MERGE**2)
    scale = min(1.0, MAX_SIDE_PATCHES * PATCH / max(size), PATCH * math.sqrt(limit / math.prod(size)))
    while True:
        width, height = (max(1, int(side * scale + 1e-9)) for side in size)
        if _patches_along(width) * _patches_along(height) <= limit:
            return width, height
        # Just enough for one side to lose a row or a column of tokens.
        fewer = (PATCH * (_patches_along(now) - MERGE) / side for now, side in zip((width, height), size, strict=True))
        scale = max(fewer)


def _patches_along(pixels: int) -> int:
    return -(-pixels // (PATCH * MERGE)) * MERGE


@functools.lru_cache(maxsize=1024)
def _caption(tokenizer: Tokenizer, width: int, height: int) -> np.ndarray:
    return tokenizer.encode(f"image {width}x{height}")


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and RGBA if it has transparency."""
    # `ImageOps.exif_transpose` also writes the tags out again, and fails on many cameras' odd ones.
    profile, turn = image.info.get("icc_profile"), UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = image if turn is None else image.transpose(turn)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    shown = image.convert("RGBA" if image.has_transparency_data else "RGB")
    # As a viewer does, we pass over a profile that is damaged or is for other channels.
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        if profile:
            colours, screen = image if image.mode == "CMYK" else shown, ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(colours, io.BytesIO(profile), screen, outputMode=shown.mode) or shown
    return shown


def _over_chessboard(image: Image.Image) -> np.ndarray:
    if image.mode != "RGBA":
        return np.asarray(image)
    rows, columns = (np.arange(side) // CHESS_SQUARE % 2 for side in (image.height, image.width))
    board = Image.fromarray(np.array(CHESS_SHADES, np.uint8)[rows[:, None] ^ columns]).convert("RGBA")
    return np.asarray(Image.alpha_composite(board, image).convert("RGB"))
