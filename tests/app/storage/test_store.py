"""The store's format, and a crash at each step of changing it."""

import errno
import itertools
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from app.errors import ConflictError, ServiceError, UnavailableError
from app.storage.store import PublishTarget, Store
from app.storage.versions import VersionRecord
from converter.errors import IsomapError
from converter.model.info import Approximation

# Changes the store, and is killed just before the given operation on the file system.
CRASH_SCRIPT = """
import os, signal, sys
from pathlib import Path
from app.storage.store import Store, PublishTarget

def apply_changes(root, steps):
    store = Store(root)
    record = store.get_version("roll", 1).read_record()
    for content in "23":
        (root / "scratch" / content).mkdir()
        (root / "scratch" / content / "source").write_text(content)

    def publish_content(content, activate):
        target, staged = PublishTarget("roll", activate), root / "scratch" / content
        store.publish_version(target, staged, record.model_copy(update={"sha256": content}))

    def count_operation(event, _):
        nonlocal steps
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
            if (steps := steps - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_operation)
    for done, action in enumerate([
        lambda: publish_content("2", True),
        lambda: publish_content("3", False),
        lambda: store.activate_version(store.get_version("roll", 3)),
        lambda: store.activate_version(store.get_version("roll", 1)),
        lambda: store.delete_versions("roll", 3),
        lambda: store.delete_versions("roll"),
    ], 1):
        action()
        os.write(1, b"%s %d\\n" % (root.name.encode(), done))

for root in Path(sys.argv[1]).iterdir():
    if not os.fork():
        apply_changes(root, int(root.name))
        os._exit(0)
    os.wait()
"""

# A record written by the first release, which every later release must read.
RECORD = """{"sha256": "old", "created": "2027-01-04T12:00:00Z", "info": {
    "n_samples": 400, "n_features": 3, "n_components": 2, "feature_names": null,
    "allows_missing": false, "metric": "euclidean", "n_neighbors": 10, "radius": null,
    "n_landmarks": null, "precision": "float32", "verified_error": 1e-7, "spacing": 3.5,
    "approximation": null}}"""


def create_format_1_store(root):
    directory = root / "models" / "roll" / "1"
    directory.mkdir(parents=True)
    (root / "format").write_text("1\n")
    (directory / "source").write_bytes(b"old")
    (directory / "record.json").write_text(RECORD)
    Store(root).initialize_layout()


@pytest.fixture
def store(tmp_path):
    create_format_1_store(tmp_path)
    return Store(tmp_path)


def publish_content(store, content, info=None, name="roll", **target):
    record = VersionRecord.model_validate_json(RECORD)
    record.sha256, record.info = content, record.info.model_copy(update=info)
    (staged := store.ensure_directory("scratch") / content).mkdir()
    (staged / "source").write_text(content)
    return store.publish_version(PublishTarget(name, **target), staged, record)[0].number


def get_version_state(store):
    versions = store.list_versions("roll")
    return versions.numbers, versions.active


def test_crash_at_any_step_preserves_acknowledged_changes(tmp_path):
    steps, all_three = range(64), (1, 2, 3)
    expected = [
        *(((1,), 1), ((1, 2), 2), (all_three, 2), (all_three, 3), (all_three, 1)),
        *(((1, 2), 1), ((), None)),
    ]
    for step in steps:
        create_format_1_store(tmp_path / str(step))
    output = subprocess.check_output([sys.executable, "-c", CRASH_SCRIPT, tmp_path], text=True)
    acknowledged = dict(map(int, line.split()) for line in output.splitlines())
    assert acknowledged[steps[-1]] == 6
    states = []
    for step in steps:
        store = Store(tmp_path / str(step))
        store.initialize_layout()
        states.append(get_version_state(store))
        assert states[-1] in expected[acknowledged.get(step, 0) :][:2]
        for version in (
            store.get_version("roll", number) for number in store.list_version_numbers("roll")
        ):
            assert version.source.read_text() == version.read_record().sha256
        assert len(list(store.root.rglob("source"))) == len(store.list_version_numbers("roll"))
    assert [state for state, _ in itertools.groupby(states)] == expected


def test_random_operations_match_a_reference_model(store):
    """In the reference model, the active version is the top of a stack."""
    rng, numbers, stack, last, conflict_count = random.Random(0), [1], [1], 1, 0
    for _ in range(200):
        action = rng.choices(["publish", "activate", "delete", "clear"], [8, 4, 7, 1])[0]
        if action == "publish" or not numbers:
            activate, last = rng.random() < 0.5, last + 1
            assert publish_content(store, str(last), activate=activate) == last
            numbers, stack = [*numbers, last], stack + [last] * activate
        elif action == "activate":
            store.activate_version(store.get_version("roll", number := rng.choice(numbers)))
            stack = [*(n for n in stack if n < number), number]
        elif action == "clear":
            store.delete_versions("roll")
            numbers, stack = [], []
        elif stack == [number := rng.choice(numbers)] and numbers[1:]:
            with pytest.raises(ConflictError, match="activate one of them first"):
                store.delete_versions("roll", number)
            conflict_count += 1
        else:
            store.delete_versions("roll", number)
            numbers, stack = ([n for n in part if n != number] for part in (numbers, stack))
        assert get_version_state(store) == (tuple(numbers), max(stack, default=None))
        assert len(list(store.root.rglob("source"))) == len(numbers)
        assert len(list(store.root.glob("models/roll/*"))) <= 2 * len(numbers) + 3
    assert conflict_count


APPROXIMATE = Approximation(method="mlp", tolerance=1, median_error=0, p99_error=0, max_error=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"info": {"approximation": APPROXIMATE}}, "exact model"),
        ({"info": {"approximation": APPROXIMATE}, "activate": False}, "exact model"),
        ({"align": True}, "changed while this one was aligned"),
        ({"must_be_first": True}, "already"),
    ],
)
def test_publish_checks_its_conditions_under_the_lock(store, options, cause):
    with pytest.raises(ServiceError, match=cause):
        publish_content(store, "new", **options)
    assert get_version_state(store) == ((1,), 1)


def test_reuse_does_not_activate_an_approximation_over_an_exact_version(store):
    publish_content(store, "new", {"approximation": APPROXIMATE}, name="small")
    publish_content(store, "exact", name="small", activate=False)
    publish_content(store, "newer", {"approximation": APPROXIMATE}, name="small")
    store.activate_version(store.get_version("small", 2))
    with pytest.raises(ServiceError, match="exact model"):
        store.reuse_version(PublishTarget("small"), "newer")


def test_missing_store_is_not_recreated(store):
    shutil.rmtree(store.root)
    with pytest.raises(UnavailableError, match="directory is missing"):
        publish_content(store, "new")


def test_store_ignores_unrelated_files(store):
    unrelated_names = [
        "old.deleted",
        ".deleted",
        "7",
        "1.bak",
        "0.deleted",
        "9" * 5 + "x",
        "\u0663",
    ]
    paths = [store.root / "models" / "roll" / name for name in unrelated_names]
    paths += [store.root / directory / "notes.txt" for directory in ("models", "scratch", "jobs")]
    for path in paths:
        path.touch()
    store.initialize_layout()
    assert (store.list_model_names(), get_version_state(store)) == (["roll"], ((1,), 1))
    assert publish_content(store, "new") == 8
    store.delete_versions("roll")
    assert store.list_model_names() == []


def test_read_only_store_opens(store, monkeypatch, caplog):
    key, real_open = store.get_or_create_api_key(), Path.open

    def open_read_only(path, mode="r", *args, **options):
        if "r" not in mode:
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_read_only)
    store.initialize_layout()
    assert "cannot be written" in caplog.text
    with pytest.raises(OSError, match="Read-only"):
        store.delete_versions("roll")
    assert (store.get_or_create_api_key(), get_version_state(store)) == (key, ((1,), 1))


def test_new_store_is_private(tmp_path):
    Store(tmp_path / "store").initialize_layout()
    assert stat.S_IMODE((tmp_path / "store").stat().st_mode) == 0o700


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "format").write_text("3\n")
    with pytest.raises(IsomapError, match=r"format '3'.*upgrade"):
        Store(tmp_path).initialize_layout()


def test_unrelated_directory_is_not_used_as_a_store(tmp_path):
    (tmp_path / "scratch" / "thesis").mkdir(parents=True)
    with pytest.raises(IsomapError, match="not a store"):
        Store(tmp_path).initialize_layout()
    assert (tmp_path / "scratch" / "thesis").exists()
