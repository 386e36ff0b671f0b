"""HDR to SDR, and transparency to a background."""

from functools import cache

import numpy as np

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # by their numbers in ITU-T H.273
_SDR_WHITE = 203.0  # nits, ITU-R BT.2408
_PEAK = 1000.0  # nits: HLG's nominal display, and the usual mastering peak of PQ
_KNEE = 0.15  # of SDR white; mid-grey and all that is darker is left as it is
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(signal: np.ndarray, transfer: str, *, bt2020: bool = True) -> np.ndarray:
    """uint16 R'G'B' [H,W,3] in "PQ" or "HLG", as uint8 BT.709.

    The curve is fixed, not fitted to each frame, so that brightness does not flicker.
    """
    light = _linear(transfer)[signal]
    if transfer == "HLG":
        light *= (light @ _BT2020_LUMA)[..., None] ** 0.2 * _PEAK
    light /= _SDR_WHITE
    if bt2020:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    # Scaling the channels alike keeps the hue. Above the knee, a Reinhard curve brings the peak to 1.
    brightest = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), np.maximum(light[..., 2:], _KNEE))
    over, top = (brightest - _KNEE) / (1 - _KNEE), (_PEAK / _SDR_WHITE - _KNEE) / (1 - _KNEE)
    light *= np.minimum(_KNEE + (1 - _KNEE) * over * (1 + over / top**2) / (1 + over), 1) / brightest
    return (light ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)


def composite(rgba: np.ndarray, background: int) -> np.ndarray:
    """uint8 [H,W,4] over a grey level, as [H,W,3]."""
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + background * (255 - alpha) + 127) // 255).astype(np.uint8)


@cache
def _linear(transfer: str) -> np.ndarray:
    """For each 16-bit code, nits (PQ) or scene light from 0 to 1 (HLG), as ITU-R BT.2100 defines them."""
    code = np.linspace(0, 1, 1 << 16)
    if transfer == "PQ":
        power = code ** (1 / 78.84375)
        light = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)
