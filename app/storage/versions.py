"""One model's directory, whose entry names encode the versions and which of them is active.

    3/source        the uploaded file, which is authoritative
    3/record.json   its checksum and description
    3/cache/        files derived from the source, which can be rebuilt
    3.inactive      version 3 is staged or rolled back; the newest without this marker is active
    2.removed/      version 2 is deleted
    1.deleted       all versions up to 1 are deleted

A request therefore needs one directory listing. Each change takes effect through one rename, empty
file or unlink, and needs no disk space for data. The marker with the highest number is kept, so
version numbers are never reused.
"""

# ruff: noqa: PTH208  (os.listdir is several times faster, and each embedding request calls it)

import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from app.errors import NotFoundError, ServiceError, UnavailableError
from converter.comparison.schema import Alignment, Changes
from converter.model.info import ModelInfo

SOURCE_FILENAME, RECORD_FILENAME = "source", "record.json"
INACTIVE_SUFFIX, REMOVED_SUFFIX, DELETED_SUFFIX = ".inactive", ".removed", ".deleted"
_ENTRY_PATTERN = re.compile(
    rf"([1-9][0-9]{{0,8}})(|\{INACTIVE_SUFFIX}|\{REMOVED_SUFFIX}|\{DELETED_SUFFIX})"
)


class VersionRecord(BaseModel):
    """The content of `record.json`."""

    sha256: str
    created: datetime
    info: ModelInfo  # As described by the release that stored the version.
    suffix: str = ""  # Of the uploaded file's name.
    alignment: Alignment | None = None
    changes: Changes | None = None


class Version(NamedTuple):
    """A reference to one version of a model, which may have been deleted."""

    name: str
    number: int
    models_directory: Path

    def __str__(self) -> str:
        return f"version {self.number} of model {self.name!r}"

    @property
    def directory(self) -> Path:
        return self.models_directory / self.name / str(self.number)

    @property
    def source(self) -> Path:
        return self.directory / SOURCE_FILENAME

    def get_marker_path(self, suffix: str) -> Path:
        """Return the path of this version's marker with `suffix`, such as `INACTIVE_SUFFIX`."""
        return self.directory.with_suffix(suffix)

    def read_record(self) -> VersionRecord:
        """Read `record.json`.

        Raises
        ------
        NotFoundError
            If the version has been deleted.
        UnavailableError
            If the record is missing or corrupt.
        """
        try:
            content = (self.directory / RECORD_FILENAME).read_bytes()
            return VersionRecord.model_validate_json(content)
        except (FileNotFoundError, ValidationError) as error:
            raise self.make_unreadable_error() from error

    def try_read_record(self) -> VersionRecord | None:
        """Like `read_record`, but return None if the record is missing or corrupt."""
        with suppress(ServiceError):
            return self.read_record()
        return None

    def make_unreadable_error(self) -> ServiceError:
        """Return the error for a missing or corrupt file: the version is deleted, or damaged."""
        if not self.directory.exists():
            return NotFoundError(f"{self} has been deleted; GET /models lists the others")
        return UnavailableError(f"the stored file of {self} is damaged; upload it again")


class VersionListing(NamedTuple):
    """The version numbers of one model at one moment, in ascending order."""

    numbers: tuple[int, ...] = ()
    released: tuple[int, ...] = ()  # The numbers that have no inactive marker.
    highest_assigned: int = 0  # Including deleted versions.
    deleted_up_to: int = 0

    @property
    def active(self) -> int | None:
        return self.released[-1] if self.released else None

    @property
    def active_or_newest(self) -> int | None:
        return self.active or max(self.numbers, default=None)


def read_version_listing(directory: str) -> VersionListing:
    """List the versions in a model's `directory`. A missing directory has none."""
    try:
        return _parse_entries(directory, tuple(os.listdir(directory)))
    except (FileNotFoundError, NotADirectoryError):
        return VersionListing()


@lru_cache(maxsize=256)
def _parse_entries(directory: str, entries: tuple[str, ...]) -> VersionListing:
    numbers_by_suffix: dict[str, set[int]] = defaultdict(set)
    for entry in filter(None, map(_ENTRY_PATTERN.fullmatch, entries)):
        numbers_by_suffix[entry[2]].add(int(entry[1]))
    deleted_up_to = max(numbers_by_suffix[DELETED_SUFFIX], default=0)
    numbers = [
        number
        for number in sorted(numbers_by_suffix[""])
        if number > deleted_up_to and not Path(directory, str(number)).is_file()
    ]
    released = [number for number in numbers if number not in numbers_by_suffix[INACTIVE_SUFFIX]]
    highest_assigned = max(set().union(*numbers_by_suffix.values()), default=0)
    return VersionListing(tuple(numbers), tuple(released), highest_assigned, deleted_up_to)


def purge_deleted_versions(directory: Path) -> None:
    """Remove the files of the deleted versions in a model's `directory`.

    This needs no lock. Errors are ignored, because the next startup retries.
    """
    with suppress(OSError):
        entries = tuple(os.listdir(directory))
        listing = _parse_entries(str(directory), entries)
        for entry in filter(None, map(_ENTRY_PATTERN.fullmatch, entries)):
            path, number, suffix = directory / entry[0], int(entry[1]), entry[2]
            is_current_marker = (suffix, number) == (DELETED_SUFFIX, listing.deleted_up_to)
            if number in listing.numbers or is_current_marker:
                continue
            if not suffix and number <= listing.deleted_up_to:
                # Rename first, so that readers never see a partly removed version.
                path = path.rename(path.with_suffix(REMOVED_SUFFIX))
            reserves_number = listing.deleted_up_to < number == listing.highest_assigned
            if path.is_dir():
                for child in list(path.iterdir()) if reserves_number else [path]:
                    shutil.rmtree(child) if child.is_dir() else child.unlink()
            elif suffix and not reserves_number:
                path.unlink()
