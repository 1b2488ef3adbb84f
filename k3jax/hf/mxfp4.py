"""MXFP4: four bits a value, and a power of two for each 32 values along a row."""

import numpy as np
from jaxtyping import Float, UInt8

GROUP = 32
PACKED, SCALE = "_packed", "_scale"  # how the names of a matrix's two tensors end

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])  # bit 3 is the sign
_PAIRS = np.stack([np.tile(_VALUES, 16), np.repeat(_VALUES, 16)], axis=-1)  # of each byte, low nibble first
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def decode(packed: UInt8[np.ndarray, "N half"], scales: UInt8[np.ndarray, "N groups"]) -> Float[np.ndarray, "N _"]:
    """In float32. bfloat16 holds these values exactly too."""
    groups = _PAIRS.take(packed, axis=0).reshape(*scales.shape, GROUP)
    with np.errstate(over="ignore"):
        groups *= _SCALES[scales][..., None]
    return groups.reshape(len(packed), -1)


def encode(values: Float[np.ndarray, "N _"]) -> tuple[UInt8[np.ndarray, "N half"], UInt8[np.ndarray, "N groups"]]:
    """Rounds float32 to the nearest code, and ties to the even one. Values that were decoded stay as they are."""
    groups = values.reshape(len(values), -1, GROUP)
    magnitudes = np.abs(groups)
    # A group's largest value lands in [3.5, 7). Above that, clipping it to 6 costs more than a coarser scale.
    exponents = (magnitudes.view(np.int32).max(axis=-1) + (1 << 21)) >> 23
    scales = np.maximum(exponents - 2, 0).astype(np.uint8)
    magnitudes /= _SCALES[scales][..., None]
    codes = np.signbit(groups).view(np.uint8) << 3
    for code, midpoint in enumerate((_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2):
        codes += magnitudes >= midpoint if code % 2 else magnitudes > midpoint
    codes = codes.reshape(values.shape)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales
