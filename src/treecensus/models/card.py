"""Model cards: the metadata in a model file, readable without torch."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny, ValidationError

from treecensus.errors import InputError
from treecensus.models.architectures import BaseArchitecture
from treecensus.models.registry import parse_architecture

FORMAT_VERSION = 1
METADATA_KEY = "treecensus"
PROVENANCE_KEYS = ("model", "trained_on")
PixelEncoding = Literal["bytes", "reflectance", "scaled"]


class ModelCard(BaseModel):
    """A model's input requirements, provenance and evaluation scores."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: int = FORMAT_VERSION
    name: str
    product: str
    architecture: Annotated[SerializeAsAny[BaseArchitecture], BeforeValidator(parse_architecture)]
    bands: tuple[str, ...]
    pixel_m: float = Field(gt=0)
    # Pixel encoding of the training imagery; None if the scaling makes the model insensitive to it.
    values: PixelEncoding | None = None
    margin_px: int = Field(ge=0, le=512)
    # Set for networks with a global receptive field, which only run on fixed cells of this size.
    lattice_px: int | None = Field(None, gt=0, le=1024)
    min_confidence: float = Field(0.5, ge=0, le=1)
    min_area_m2: float = Field(0, ge=0)
    created: str
    training_data: str = ""
    limits: str = ""
    training: dict[str, Any] = {}
    scores: dict[str, dict[str, float | None]] = {}

    @property
    def provenance(self) -> dict[str, str]:
        """The model name and training data, as recorded in outputs."""
        return dict(zip(PROVENANCE_KEYS, (self.name, self.training_data), strict=True))

    @property
    def band_statistics(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Per-band means and standard deviations of the training imagery, in uint8 units."""
        architecture = getattr(self.architecture, "scattered", self.architecture)
        statistics = self.training.get("imagery") or architecture.model_dump()
        if "means" not in statistics:
            return None
        return tuple(statistics["means"]), tuple(statistics["deviations"])

    @property
    def threshold_pct(self) -> int:
        return round(self.min_confidence * 100)


def read_card(content: bytes, source: str) -> ModelCard:
    """Parse the model card in the header of a safetensors file."""
    data_offset = 8 + int.from_bytes(content[:8], "little")
    try:
        header = json.loads(content[8:data_offset])
        card = json.loads(header["__metadata__"][METADATA_KEY])
        version = int(card["format_version"])
    except ValueError, KeyError, TypeError:
        raise InputError(
            f"{source} is not a treecensus model (a .safetensors file with a model card)."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has model format {version}, but this treecensus version supports up to "
            f"{FORMAT_VERSION}. Upgrade treecensus."
        )
    tensors = [entry for name, entry in header.items() if name != "__metadata__"]
    length = data_offset + max(tensor["data_offsets"][1] for tensor in tensors)
    if len(content) != length:
        raise InputError(f"{source} is corrupt: expected {length} bytes, got {len(content)}.")
    try:
        return ModelCard.model_validate(card)
    except ValidationError as error:
        raise InputError(f"The model card in {source} is invalid: {error}") from None
