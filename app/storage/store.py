"""The directory that all workers and replicas share, and their only channel of communication.

    format          the version of the layout
    models/NAME/    a model's versions, as `versions` describes
    scratch/ID/     a workspace, locked by its owner

One file lock serializes all changes. The rules for replacing a version are checked under it.
"""

import asyncio
import logging
import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from app.errors import ConflictError, InvalidRequestError, NotFoundError, UnavailableError
from app.storage import disk
from app.storage.compatibility import find_breaking_change
from app.storage.versions import (
    DELETED_SUFFIX,
    INACTIVE_SUFFIX,
    RECORD_FILENAME,
    REMOVED_SUFFIX,
    SOURCE_FILENAME,
    VersionListing,
    VersionRecord,
    purge_deleted_versions,
    read_version_listing,
)
from app.storage.versions import Version as Version
from converter.errors import IsomapError

# Format 1 is this layout without staged, individually deleted or aligned versions.
STORE_FORMAT = 2
_NAME_PATTERN = re.compile(r"\w[\w .,()+=@-]{0,62}(?<![ .])")
_COMPRESSION_SUFFIX = re.compile(r"\.(z|gz|bz2|xz|lzma|lz4)\Z", re.IGNORECASE)
_MAX_LISTED_VERSIONS = 10  # In an error message.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishTarget:
    """The name to publish a new version under, and the conditions for publishing it.

    Parameters
    ----------
    name
        The model's name. An invalid one raises `InvalidRequestError`.
    activate
        If False, the version is staged.
    align
        Whether to align the embedding with that of the active version.
    must_be_first
        Whether to reject the version if the model exists.
    require_compatible
        Whether to reject the version if it would break the active version's callers. Set it when
        `name` was derived from a file name and the caller did not specify `activate`.
    """

    name: str
    activate: bool = True
    align: bool = False
    must_be_first: bool = False
    require_compatible: bool = False

    def __post_init__(self) -> None:
        _validate_model_name(self.name)


def derive_model_name(filename: str) -> str:
    """Return `strip_suffixes(filename)`, or raise `InvalidRequestError` if it is no valid name."""
    return _validate_model_name(strip_suffixes(filename))


def strip_suffixes(filename: str) -> str:
    """Remove the directory, any compression suffix, and one more suffix: "a/b.pkl.gz" is "b"."""
    return PureWindowsPath(_COMPRESSION_SUFFIX.sub("", filename)).stem


def _validate_model_name(name: str) -> str:
    if not _NAME_PATTERN.fullmatch(name):
        raise InvalidRequestError(
            f"{name!r:.100} cannot name a model; give a name of up to 63 letters, digits, spaces "
            "and _.,()+=@- that starts with a letter or digit and ends in no dot or space"
        )
    return name


class Store:
    """Reads and changes the model versions on disk. It caches no state.

    Parameters
    ----------
    root
        The store's directory.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._models_directory = root / "models"
        self._scratch_directory = root / "scratch"
        self._lock_path = root / "lock"

    def initialize_layout(self) -> None:
        """Create the store or check its format, and remove what a crash left behind.

        Raises
        ------
        IsomapError
            If the format is newer than this release, or `root` holds something else.
        OSError
            If a new store cannot be created. An existing read-only store is only logged.
        """
        format_path = self.root / "format"
        stored_format = format_path.read_text().strip() if format_path.exists() else None
        if stored_format not in (None, "1", str(STORE_FORMAT)):
            raise IsomapError(
                f"the store {self.root} is in format {stored_format!r:.20}, and this release reads "
                f"formats up to {STORE_FORMAT}; upgrade isomap-service"
            )
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            with disk.lock_file(self._lock_path):
                # Without this check, the cleanup below could delete the operator's directories.
                has_content = self._models_directory.exists() or self._scratch_directory.exists()
                if has_content and not format_path.exists():
                    raise IsomapError(
                        f"{self.root} is not a store; give --store an empty directory"
                    )
                if stored_format != str(STORE_FORMAT):
                    disk.write_durably(format_path, b"%d\n" % STORE_FORMAT)
                for name in ("models", "scratch", "jobs", "imported"):
                    self.ensure_directory(name)
                disk.fsync_paths(self.root, self.root.parent)
                for directory in self._scratch_directory.iterdir():
                    if not self.is_workspace_locked(directory.name):
                        shutil.rmtree(directory, ignore_errors=True)
                for directory in self._models_directory.iterdir():
                    purge_deleted_versions(directory)
        except OSError as error:
            if stored_format is None:
                raise
            _log.error("the store cannot be written (%s); serving the models that it has", error)

    def ensure_directory(self, name: str) -> Path:
        """Return the subdirectory `name`, and create it if it is missing.

        Raises
        ------
        UnavailableError
            If `root` is missing. Creating it would conceal a volume that is not mounted.
        """
        try:
            (path := self.root / name).mkdir(0o700, exist_ok=True)
        except FileNotFoundError:
            raise UnavailableError(
                "the store's directory is missing; restore it, or restart to create a new one"
            ) from None
        return path

    def get_or_create_api_key(self) -> str:
        """Return the API key in the file `key`, and generate it on first use."""
        path = self.root / "key"

        def read_key() -> str:
            return path.read_text().strip() if path.exists() else ""

        if not read_key():
            with disk.lock_file(self._lock_path):
                if not read_key():
                    disk.write_durably(path, f"{secrets.token_urlsafe(32)}\n".encode())
        return read_key()

    def list_model_names(self, *, active_only: bool = False) -> list[str]:
        """Return the sorted names of the models; with `active_only`, those that are active."""
        names = []
        with suppress(FileNotFoundError):
            for name in os.listdir(self._models_directory):  # noqa: PTH208
                with suppress(PermissionError):  # A foreign directory, such as lost+found.
                    listing = self.list_versions(name)
                    if listing.released if active_only else listing.numbers:
                        names.append(name)
        return sorted(names)

    def list_versions(self, name: str) -> VersionListing:
        """Return the versions of model `name`. An unknown or invalid name has none."""
        if not _NAME_PATTERN.fullmatch(name):
            return VersionListing()
        return read_version_listing(f"{self._models_directory}/{name}")

    def list_version_numbers(self, name: str) -> tuple[int, ...]:
        """Return the version numbers of model `name`, in ascending order."""
        return self.list_versions(name).numbers

    def get_version(self, name: str, number: int) -> Version:
        """Return a reference to a version, without checking that it exists."""
        return Version(name, number, self._models_directory)

    def find_version(self, name: str, number: int | None = None) -> Version:
        """Return version `number` of model `name`; by default the active version.

        Raises
        ------
        NotFoundError
            If the model or the version does not exist, or no version is active.
        """
        listing = self.list_versions(name)
        if (selected := number or listing.active) and selected in listing.numbers:
            return self.get_version(name, selected)
        if not listing.numbers:
            raise NotFoundError(f"there is no model {name!r:.100}; GET /models lists the models")
        choices = ", ".join(map(str, listing.numbers[-_MAX_LISTED_VERSIONS:]))
        if len(listing.numbers) > _MAX_LISTED_VERSIONS:
            choices = f"..., {choices}"
        if number:
            raise NotFoundError(f"model {name!r} has no version {number}; it has {choices}")
        raise NotFoundError(
            f"model {name!r} has no active version; activate or ask for one of {choices}"
        )

    def find_versions_by_checksum(self, name: str, sha256: str) -> list[Version]:
        """Return the versions of model `name` whose recorded checksum is `sha256`."""
        versions = (self.get_version(name, number) for number in self.list_version_numbers(name))
        return [
            version
            for version in versions
            if (record := version.try_read_record()) and record.sha256 == sha256
        ]

    def reuse_version(self, target: PublishTarget, sha256: str) -> Version | None:
        """Return the active or newest version if publishing a file would only duplicate it.

        Parameters
        ----------
        target
            Its conditions are checked, and the version is activated if it says so.
        sha256
            The checksum of the file to publish.
        """
        with disk.lock_file(self._lock_path):
            return self._reuse_version(target, sha256)

    def publish_version(
        self, target: PublishTarget, staged_directory: Path, record: VersionRecord
    ) -> tuple[Version, bool]:
        """Atomically add a version to a model.

        Parameters
        ----------
        target
            The model's name, and the conditions to check.
        staged_directory
            A directory in a workspace that holds the source. It is moved into the store.
        record
            The version's metadata.

        Returns
        -------
        version : Version
        is_new : bool
            False if an identical version was reused.

        Raises
        ------
        ConflictError
            If a condition of `target` does not hold.
        InvalidRequestError
            If an approximation would replace an exact model.
        """
        disk.write_durably(staged_directory / RECORD_FILENAME, record.model_dump_json().encode())
        with disk.lock_file(self._lock_path):
            if duplicate := self._reuse_version(target, record.sha256):
                return duplicate, False
            listing = self.list_versions(target.name)
            if target.must_be_first and listing.numbers:
                raise ConflictError(f"there is a model {target.name!r} already")
            if target.align and listing.active != (record.alignment and record.alignment.onto):
                raise ConflictError(
                    f"the active version of {target.name!r} changed while this one was aligned; "
                    "send it again"
                )
            self._check_replacement(target, record)
            version = self.get_version(target.name, listing.highest_assigned + 1)
            self._move_into_store(staged_directory, version, activate=target.activate)
        return version, True

    def require_approximate(self, name: str) -> None:
        """Raise `InvalidRequestError` if `name` is an exact model.

        Callers that specify no version must never get approximate answers without opting in.
        """
        if number := self.list_versions(name).active_or_newest:
            record = self.get_version(name, number).try_read_record()
            if not (record and record.info.approximation):
                raise InvalidRequestError(
                    f"{name!r} is an exact model, which an approximation never replaces; "
                    "choose another name"
                )

    def repair_source(self, version: Version, intact_file: Path) -> None:
        """Replace the corrupt source of `version` with `intact_file`, which is in a workspace."""
        disk.fsync_paths(intact_file)
        try:
            (link := intact_file.with_name(secrets.token_hex(8))).hardlink_to(intact_file)
            link.replace(version.source)
            disk.fsync_paths(version.directory)
        except FileNotFoundError as error:
            raise version.make_unreadable_error() from error
        _log.warning("the stored file of %s was damaged, and has been repaired", version)

    def restore_version(
        self, version: Version, staged_directory: Path, record: VersionRecord
    ) -> None:
        """Recreate `version`, whose record or directory is missing, under its original number.

        `staged_directory` and `record` are as for `publish_version`.
        """
        disk.write_durably(staged_directory / RECORD_FILENAME, record.model_dump_json().encode())
        with disk.lock_file(self._lock_path):
            listing = self.list_versions(version.name)
            if version.number > listing.highest_assigned:
                self._move_into_store(staged_directory, version, activate=True)
            elif version.number in listing.numbers:
                for filename in SOURCE_FILENAME, RECORD_FILENAME:
                    (staged_directory / filename).replace(version.directory / filename)
                disk.fsync_paths(version.directory)
        _log.warning("%s was lost from the store, and has been restored", version)

    def activate_version(self, version: Version) -> None:
        """Make `version` the active one, or raise `NotFoundError` if it has been deleted."""
        with disk.lock_file(self._lock_path):
            self._activate_version(self.find_version(version.name, version.number))

    def find_successor(self, version: Version) -> Version | None:
        """Return the version that becomes active if `version` is deleted.

        Returns
        -------
        Version or None
            None if `version` is not active, or is the only one.

        Raises
        ------
        ConflictError
            If all other versions are staged or rolled back. Those never activate implicitly.
        """
        listing = self.list_versions(version.name)
        if version.number != listing.active or len(listing.numbers) == 1:
            return None
        if len(listing.released) == 1:
            raise ConflictError(
                f"{version} is active, and the others are staged or were rolled back; "
                "activate one of them first, or delete the whole model"
            )
        return self.get_version(version.name, listing.released[-2])

    def delete_versions(self, name: str, number: int | None = None) -> None:
        """Delete version `number` of model `name`; by default all. This works on a full disk.

        Raises
        ------
        NotFoundError
            If the model or the version does not exist.
        ConflictError
            As `find_successor` does.
        """
        directory = self._models_directory / name
        with disk.lock_file(self._lock_path):
            listing = self.list_versions(name)
            version = self.find_version(name, number or listing.active_or_newest)
            if number:
                self.find_successor(version)
                version.directory.rename(version.get_marker_path(REMOVED_SUFFIX))
            else:
                highest = self.get_version(name, listing.highest_assigned)
                highest.get_marker_path(DELETED_SUFFIX).touch()
            disk.fsync_paths(directory)
        purge_deleted_versions(directory)

    @asynccontextmanager
    async def open_workspace(self) -> AsyncIterator[Path]:
        """Yield a locked temporary directory on the store's file system.

        It is removed on exit, or at the next startup after a crash.
        """
        directory = self.ensure_directory("scratch") / secrets.token_hex(12)
        with ExitStack() as owner_lock:
            async with disk.lock_file_async(self._lock_path):
                directory.mkdir()
                owner_lock.enter_context(disk.lock_file(directory / ".owner"))
            try:
                yield directory
            except Exception as error:
                if directory.exists():
                    raise
                raise UnavailableError(
                    "the store's scratch directory was removed during the request; send it again"
                ) from error
            finally:
                await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)

    def is_workspace_locked(self, workspace_name: str) -> bool:
        """Return whether a live process owns the workspace with this directory name."""
        return disk.is_locked(self._scratch_directory / workspace_name / ".owner")

    # The caller of each method below holds the store's lock.

    def _reuse_version(self, target: PublishTarget, sha256: str) -> Version | None:
        listing = self.list_versions(target.name)
        for number in filter(None, (listing.active, *listing.numbers[-1:])):
            version = self.get_version(target.name, number)
            if not (record := version.try_read_record()) or record.sha256 != sha256:
                continue
            aligned_onto = record.alignment and record.alignment.onto
            if listing.active in (number, aligned_onto) if target.align else aligned_onto is None:
                self._check_replacement(target, record)
                if target.activate:
                    self._activate_version(version)
                return version
        return None

    def _check_replacement(self, target: PublishTarget, record: VersionRecord) -> None:
        """Raise if the version that `record` describes must not replace the stored model."""
        if record.info.approximation:
            self.require_approximate(target.name)
        if not target.require_compatible or not (number := self.list_versions(target.name).active):
            return
        active_record = self.get_version(target.name, number).try_read_record()
        if active_record and (change := find_breaking_change(active_record.info, record.info)):
            raise ConflictError(
                f"the name {target.name!r} comes from the file, and the new model would break the "
                f"callers of the active version {number}: it {change}; set 'name' to keep both "
                "models, activate=false to stage it, or activate=true to replace it"
            )

    def _move_into_store(self, staged_directory: Path, version: Version, *, activate: bool) -> None:
        (directory := self.ensure_directory("models") / version.name).mkdir(exist_ok=True)
        if not activate:
            version.get_marker_path(INACTIVE_SUFFIX).touch()
            disk.fsync_paths(directory)
        staged_directory.rename(version.directory)
        disk.fsync_paths(directory, self._models_directory)

    def _activate_version(self, version: Version) -> None:
        """Update markers in ascending order, so that only the last step changes what is active."""
        version.get_marker_path(INACTIVE_SUFFIX).unlink(missing_ok=True)
        disk.fsync_paths(version.directory.parent)
        for number in self.list_versions(version.name).released:
            if number > version.number:
                self.get_version(version.name, number).get_marker_path(INACTIVE_SUFFIX).touch()
                disk.fsync_paths(version.directory.parent)
