"""The descriptions of model versions that the API returns."""

from contextlib import suppress
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from app.errors import ServiceError
from app.jobs.cache import read_cached_info
from app.serving.registry import ModelRegistry
from app.storage.store import Version
from converter.comparison.schema import Alignment, Changes
from converter.model.info import ModelInfo, Prediction, TextFeature


class InputDescription(BaseModel):
    """The fields that a caller needs in order to embed. The embed key may read only these."""

    name: str
    version: int
    n_features: int
    n_components: int
    feature_names: tuple[str, ...] | None
    allows_missing: bool = Field(description="Whether a point may hold null or NaN.")
    text_features: tuple[TextFeature, ...]
    prediction: Prediction | None


class Description(ModelInfo, InputDescription):
    """A version's shape, settings, measured error, history and device."""

    versions: tuple[int, ...]
    active: bool = Field(description="Whether this version answers calls that specify no version.")
    active_version: int | None
    previous_version: int | None = Field(
        description="The version that was active before the active one: a rollback's target."
    )
    changes: Changes | None = Field(
        description="The differences from the version that was active when this one was published."
    )
    alignment: Alignment | None
    created: datetime
    sha256: str = Field(description="The checksum of the model's file.")
    device: Literal["cpu", "cuda"]
    provider: str = Field(description="onnxruntime's name for the device.")
    device_reason: str = Field(description="Why that device was chosen.")
    kernel_reason: str | None = Field(
        description="Why the CPU kernels do not run; null if they do."
    )
    loaded: bool = Field(description="If false, `device` is where the model would be loaded.")


async def load_and_describe(registry: ModelRegistry, version: Version) -> Description:
    """Load `version` into `registry`, and describe it with the device that it runs on."""
    await registry.load_model(version)
    return _describe_version(registry, version)


async def describe_models(registry: ModelRegistry) -> list[Description]:
    """Describe each model's active version, or else its newest, without loading any.

    This waits until the models directory has been imported.
    """
    await registry.import_finished.wait()
    descriptions, store = [], registry.store
    for name in store.list_model_names():
        with suppress(ServiceError):  # The model was deleted concurrently, or is damaged.
            version = store.find_version(name, store.list_versions(name).active_or_newest)
            descriptions.append(_describe_version(registry, version))
    return descriptions


def _describe_version(registry: ModelRegistry, version: Version) -> Description:
    record, embedder = version.read_record(), registry.get_loaded_embedder(version)
    provider, reason = (embedder.provider, embedder.device_reason) if embedder else registry.device
    listing = registry.store.list_versions(version.name)
    return Description(
        **dict(embedder.info if embedder else read_cached_info(version) or record.info),
        name=version.name,
        version=version.number,
        versions=listing.numbers,
        active=version.number == listing.active,
        active_version=listing.active,
        previous_version=listing.released[-2] if len(listing.released) > 1 else None,
        changes=record.changes,
        alignment=record.alignment,
        created=record.created,
        sha256=record.sha256,
        device="cuda" if provider.startswith("CUDA") else "cpu",
        provider=provider,
        device_reason=reason,
        kernel_reason=embedder.kernel_reason if embedder else "the model is not loaded",
        loaded=embedder is not None,
    )
