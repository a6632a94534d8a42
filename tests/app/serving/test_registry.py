"""Loading and evicting models."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from app.container import Service
from app.serving import registry
from converter.errors import DeviceError
from converter.runtime import cuda


@pytest.mark.parametrize(("gpu_gib", "workers", "capacity"), [(0.6, 1, 2), (1.2, 2, 2), (8, 1, 3)])
def test_registry_evicts_from_the_gpu_before_loading(
    server, settings, monkeypatch, gpu_gib, workers, capacity
):
    """The models run on the CPU here; the provider name and the GPU memory size are mocked."""
    for name in "abc":
        shutil.copytree(
            server.store_directory / "models" / "roll", settings.store / "models" / name
        )
    loaded_counts = []

    def list_loaded_names():
        return [
            name
            for name in "abc"
            if service.models.get_loaded_embedder(service.store.find_version(name))
        ]

    def open_embedder(*arguments, real=registry.Embedder, **options):
        loaded_counts.append(len(list_loaded_names()))
        return real(*arguments, **options)

    monkeypatch.setattr(registry, "Embedder", open_embedder)
    monkeypatch.setattr(registry, "choose_device", lambda _: (cuda.CUDA, ""))
    monkeypatch.setattr(cuda, "get_device_memory", lambda: int(gpu_gib * 2**30))

    service = Service(replace(settings, workers=workers))

    async def main():
        for name in "abac":
            await service.models.load_model(service.store.find_version(name))

    asyncio.run(main())
    assert max(loaded_counts) == capacity - 1
    assert list_loaded_names() == {2: ["a", "c"], 3: ["a", "b", "c"]}[capacity]


@pytest.fixture
def service(server, settings):
    """With two versions of "roll", neither of them loaded."""
    for number in "12":
        shutil.copytree(
            server.store_directory / "models/roll/1", settings.store / "models/roll" / number
        )
    return Service(settings)


def test_registry_deletes_an_upload_that_the_device_cannot_run(service, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise DeviceError("CUDA is unusable: out of memory")

    monkeypatch.setattr(registry, "Embedder", raise_out_of_memory)
    with pytest.raises(DeviceError, match="out of memory"):
        asyncio.run(service.models.load_uploaded_model(service.store.find_version("roll")))
    assert service.store.list_version_numbers("roll") == (1,)


def test_registry_falls_back_to_the_successor_after_a_concurrent_delete(service):
    async def main():
        request = asyncio.create_task(service.models.resolve_and_load("roll", None))
        await asyncio.sleep(0)
        assert (await service.models.resolve_version("roll")).number == 2
        service.store.delete_versions("roll", 2)
        assert (await request)[0].number == 1

    asyncio.run(main())
