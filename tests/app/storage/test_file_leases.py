"""Files that change while a worker has them memory-mapped."""

import asyncio
import errno
import fcntl
import os
import shutil
import time
from pathlib import Path

import pytest

from app.container import Service
from app.errors import UnavailableError
from app.storage.file_leases import FileGuard
from app.storage.store import PublishTarget
from tests.support import assert_within_bound


@pytest.fixture(autouse=True)
def without_leases(monkeypatch):
    """Reject leases as a network file system does. test_faults.py covers granted leases."""

    def reject_lease(descriptor, command, *arguments, real_fcntl=fcntl.fcntl):
        if command == getattr(fcntl, "F_SETLEASE", None):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_fcntl(descriptor, command, *arguments)

    monkeypatch.setattr(fcntl, "fcntl", reject_lease)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(b"before")
    time.sleep(0.02)  # Timestamps have the resolution of a kernel tick.
    return tmp_path / "data"


def overwrite_preserving_mtime(path):
    """Overwrite as `cp -p` does, leaving the size and the mtime unchanged."""
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite_preserving_mtime, lambda path: os.truncate(path, 1)])
def test_guard_rejects_a_run_during_which_the_file_changed(file, change):
    with pytest.raises(UnavailableError, match="overwritten"), FileGuard([file]):
        change(file)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.chmod(0o400)])
def test_guard_ignores_a_metadata_change(file, change):
    guard = FileGuard([file])
    change(file)
    assert not guard.has_changed()


def test_registry_rebuilds_an_overwritten_graph(settings, roll, roll_file, roll_points):
    async def main():
        service = Service(settings)
        async with service.store.open_workspace() as workspace:
            (workspace / "roll").write_bytes(roll_file)
            await service.publisher.publish_file(PublishTarget("roll"), workspace / "roll")
        for change in (
            overwrite_preserving_mtime,
            lambda path: shutil.copyfile(os.devnull, path),
            Path.stat,
        ):
            model = await service.models.load_model(await service.models.resolve_version("roll"))
            actual = model.embedder.transform(roll_points)
            assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)
            await asyncio.sleep(0.02)
            change(next(settings.store.rglob("model.onnx.data")))

    asyncio.run(main())
