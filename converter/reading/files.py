"""Detect the format of a model file from its content, including inside a zip or tar file.

A member is copied to an anonymous temporary file. Its path is used only in error messages.
"""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import lz4.frame
from joblib.compressor import BinaryZlibFile

from converter import archive
from converter.errors import ModelError
from converter.reading import skops_files
from converter.reading.pickles import read_pickle
from converter.system.containers import (
    ZipReader,
    check_unpacked_size,
    convert_read_errors,
    map_file,
    unpack_to_mapped_file,
)

MAX_FILES = 64
MAX_MEMBERS = 1000
PIPELINE_MARKER = "isomap-pipeline.txt"  # The member that marks a zip from `join_files`.
_HEADER_BYTES = 512
_ZIP_MAGIC, _TAR_MAGIC = rb"PK\x03\x04", rb"(?s).{257}ustar"
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x78[\x01\x5e\x9c\xda]": BinaryZlibFile,
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ|\x5d\x00": lzma.open,
    rb"\x04\x22\x4d\x18": lz4.frame.open,
}
# A protocol index, or the start of a class name or a container in protocols 0 and 1.
_PICKLE_MAGIC = (
    rb"\x80[\x02-\x05]|\(*c[\w.]+\n[\w.]+\n(p\d+\n|q[\0-\x09]|[()])|\([dl]p0\n|[}\]]q\x00"
)
_OTHER_FORMATS = {
    rb"\Z": "empty",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": "an ONNX file, which is already converted",
    rb"\x93NUMPY": "a NumPy array",
    rb"PAR1|ARROW1|\xff\xff\xff\xff": "a Parquet or Arrow table",
    rb"ZF0x": "from a joblib older than 0.10",
    rb"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
    rb"[^\x00-\x08\x0e-\x1f]+\Z": "text, such as CSV or JSON (`isomap fit` fits a model to data)",
}


class _NotAModelError(ModelError):
    def __init__(self, description: str) -> None:
        super().__init__(
            f"the file is not a model: it is {description}; "
            "give a fitted Isomap saved with joblib, pickle or skops, or an .isomap file"
        )


def read_files(paths: list[Path], max_bytes: int) -> list[object]:
    """Read the files of one model.

    Parameters
    ----------
    paths
        The files, in pipeline order.
    max_bytes
        The limit on their total decompressed size.

    Returns
    -------
    list
        One value for each file, or for each member of a zip from `join_files`: the validated
        content of an `.isomap` file, or built-in values and stubs.

    Raises
    ------
    ModelError
        If a file is not a saved model, is damaged, or exceeds a limit.
    """
    reader, contents = _FileReader(max_bytes), []
    for path in paths:
        with _prefix_errors(path.name if len(paths) > 1 else ""), path.open("rb") as file:
            contents += reader.read_file(map_file(file))
    return contents


def join_files(paths: Sequence[Path], output_path: Path) -> None:
    """Write the files of one pipeline as one reproducible zip, which `read_model` accepts.

    The members are `0/name`, `1/name` and so on, and `PIPELINE_MARKER`. Stores keep these
    zips, so that layout must not change.

    Parameters
    ----------
    paths
        The files, in pipeline order.
    output_path
        The zip file to create.
    """
    with zipfile.ZipFile(output_path, "w") as zip_file:
        zip_file.writestr(
            zipfile.ZipInfo(PIPELINE_MARKER), "The numbered files are one pipeline.\n"
        )
        for index, path in enumerate(paths):
            member = zipfile.ZipInfo(f"{index}/{path.name}")
            with path.open("rb") as file, zip_file.open(member, "w", force_zip64=True) as stream:
                shutil.copyfileobj(file, stream)


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        with convert_read_errors():
            yield
    except ModelError as error:
        raise ModelError(f"{name[:80]!r}: {error}" if name else str(error)) from error.__cause__


class _FileReader:
    """Reads the files of one model, which share one limit on their decompressed size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._unpacked_bytes, self._file_count = max_bytes, 0, 0

    def read_file(self, content: Any, is_joined: bool = False) -> list[object]:
        self._file_count += 1
        if self._file_count > MAX_FILES:
            raise ModelError(f"there are over {MAX_FILES} files; save the steps as one Pipeline")
        zip_reader = re.match(_ZIP_MAGIC, _peek_header(content)) and ZipReader(
            content, self._max_bytes, self._unpacked_bytes
        )
        if not zip_reader or PIPELINE_MARKER not in zip_reader.member_names:
            content.seek(0)
            return [self._read_object(content)]
        if is_joined:  # Each level of nesting makes another copy.
            self._add_unpacked_bytes(zip_reader.unpacked_bytes)
        contents = []
        members = (re.fullmatch(r"(?s)(\d+)/(.+)", name) for name in zip_reader.member_names)
        for member in sorted(filter(None, members), key=lambda match: int(match[1])):
            with _prefix_errors(member[2]), zip_reader.open_member(member[0]) as stream:
                contents += self.read_file(
                    unpack_to_mapped_file(stream, self._max_bytes, self._unpacked_bytes), True
                )
        return contents

    def _read_object(self, content: Any, is_member: bool = False) -> object:
        for magic, decompressor in _DECOMPRESSORS.items():
            if re.match(magic, _peek_header(content)):
                with decompressor(content) as stream:
                    if is_member or not re.match(_TAR_MAGIC, _peek_header(stream)):
                        _require_pickle(_peek_header(stream))
                    content = unpack_to_mapped_file(stream, self._max_bytes, self._unpacked_bytes)
                break
        header = _peek_header(content)
        if re.match(_ZIP_MAGIC, header):
            return self._read_zip(
                ZipReader(content, self._max_bytes, self._unpacked_bytes), is_member
            )
        if re.match(_TAR_MAGIC, header) and not re.match(_PICKLE_MAGIC, header) and not is_member:
            return self._read_single_model("tar file", self._iterate_tar_members(content))
        _require_pickle(header)
        self._add_unpacked_bytes(len(content))
        return read_pickle(content)

    def _add_unpacked_bytes(self, size: int) -> None:
        self._unpacked_bytes += size
        check_unpacked_size(self._unpacked_bytes, self._max_bytes)

    def _read_zip(self, zip_reader: ZipReader, is_member: bool) -> object:
        if archive.MANIFEST in zip_reader.member_names:
            self._add_unpacked_bytes(zip_reader.unpacked_bytes)
            return archive.read_archive(zip_reader)
        if skops_files.SCHEMA in zip_reader.member_names:
            self._add_unpacked_bytes(zip_reader.unpacked_bytes)
            return skops_files.read_skops(zip_reader, self._max_bytes - self._unpacked_bytes)
        if is_member:
            raise _NotAModelError("a zip in another archive")
        members = ((name, zip_reader.open_member(name)) for name in zip_reader.member_names)
        return self._read_single_model("zip", members)

    def _iterate_tar_members(self, content: Any) -> Iterator[tuple[str, Any]]:
        with tarfile.open(fileobj=content, mode="r:") as tar:
            for member in tar:
                is_regular = member.isreg() and not member.issparse()
                yield member.name, tar.extractfile(member) if is_regular else io.BytesIO()

    def _read_single_model(self, archive_type: str, members: Iterator[tuple[str, Any]]) -> object:
        names, models = [], {}
        for name, stream in islice(members, MAX_MEMBERS + 1):
            names.append(name)
            if any(
                re.match(magic, _peek_header(stream))
                for magic in (_PICKLE_MAGIC, _ZIP_MAGIC, *_DECOMPRESSORS)
            ):
                with suppress(_NotAModelError):
                    content = unpack_to_mapped_file(stream, self._max_bytes, self._unpacked_bytes)
                    models[len(names) - 1] = self._read_object(content, is_member=True)
        if len(names) > MAX_MEMBERS:
            raise ModelError(
                f"the {archive_type} has over {MAX_MEMBERS:,} members; pack the model alone"
            )
        if not models:
            raise _NotAModelError(f"a {archive_type} of other files, such as {names[-1]!r:.60}")
        if len(models) > 1:
            model_names = ", ".join(f"{names[index]!r:.60}" for index in islice(models, 8))
            raise ModelError(
                f"the {archive_type} holds several saved objects ({model_names}); give the model's "
                "file alone, or those of its steps as separate files, in the pipeline's order"
            )
        return models.popitem()[1]


def _peek_header(stream: IO[bytes]) -> bytes:
    header = stream.read(_HEADER_BYTES)
    stream.seek(0)
    return header


def _require_pickle(header: bytes) -> None:
    if not re.match(_PICKLE_MAGIC, header):
        descriptions = (
            description for magic, description in _OTHER_FORMATS.items() if re.match(magic, header)
        )
        raise _NotAModelError(next(descriptions, "in an unknown format"))
