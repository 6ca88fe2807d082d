"""The encoding of a model's 8-bit input, and validation against its training data."""

import logging
from collections.abc import Iterable

from treecensus.errors import InputError
from treecensus.models.card import ModelCard, PixelEncoding
from treecensus.sources.scene import Scene

log = logging.getLogger(__name__)
_ENCODING_DESCRIPTIONS: dict[PixelEncoding, str] = {
    "bytes": "8-bit imagery",
    "reflectance": "satellite scenes or their mosaics, encoded as the square root of reflectance",
    "scaled": "files read with --scale, encoded linearly",
}


def detect_value_encoding(scenes: Iterable[Scene]) -> PixelEncoding:
    """Return the encoding of `scenes`; "reflectance" if empty, as for a satellite search."""
    return max(map(_get_scene_encoding, scenes), default="reflectance")


def _get_scene_encoding(scene: Scene) -> PixelEncoding:
    if not scene.is_reflectance:
        return "bytes"
    return "reflectance" if scene.reflectance or scene.scale == 255 else "scaled"


def check_value_encoding(card: ModelCard, encoding: PixelEncoding) -> None:
    """Raise if `card` expects the other reflectance encoding; warn on other mismatches."""
    if card.values is None or card.values == encoding:
        return
    message = (
        f"{card.name} was trained on {_ENCODING_DESCRIPTIONS[card.values]}. The imagery is "
        f"{_ENCODING_DESCRIPTIONS[encoding]}."
    )
    if "bytes" not in (card.values, encoding):
        raise InputError(f"{message} Use the same encoding for training and inference.")
    log.warning("%s Validate the map against labels before you use it.", message)
