"""The service's domain errors. `app.web.errors` maps them to HTTP statuses."""

import errno
import logging

from converter.errors import DeviceError, IsomapError
from converter.tables import LimitError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_DISK_FAILURE_ERRNOS = (errno.EIO, errno.ESTALE)
_FILE_LIMIT_ERRNOS = (errno.EMFILE, errno.ENFILE)
_log = logging.getLogger(__name__)


class ServiceError(Exception):
    """Base class of the errors whose message is shown to the caller.

    Parameters
    ----------
    detail
        The cause, the value received and the remedy.
    row
        Zero-based index of the offending input row, if one row is at fault.
    """

    def __init__(self, detail: str, row: int | None = None) -> None:
        super().__init__(detail, row)
        # Client text may contain lone surrogates, which UTF-8 JSON cannot encode.
        self.detail = detail.encode(errors="backslashreplace").decode()
        self.row = row

    def __str__(self) -> str:
        return self.detail


class MalformedRequestError(ServiceError):
    """The request cannot be parsed."""


class InvalidRequestError(ServiceError):
    """The request was parsed, but its content cannot be processed."""


class UnsupportedFormatError(ServiceError):
    """The request's media type or content encoding is not supported."""


class AuthenticationError(ServiceError):
    """The key is missing or wrong."""


class AuthorizationError(ServiceError):
    """The caller is not permitted to make this request."""


class NotFoundError(ServiceError):
    """The model, version, job or route does not exist."""


class ConflictError(ServiceError):
    """The request conflicts with the current state of the store."""


class TooLargeError(ServiceError):
    """The request exceeds a size or memory limit."""


class OverloadedError(ServiceError):
    """A concurrency limit is reached. The same request may succeed later."""


class UnavailableError(ServiceError):
    """The service is starting, or a model, the device or the store is unusable."""


class DiskFullError(ServiceError):
    """The store's disk has no free space."""


class InternalError(ServiceError):
    """An unexpected exception. Its cause is logged, and not shown to the caller."""


def to_service_error(error: BaseException) -> ServiceError:
    """Translate any exception into the error to report, and log those that are not the caller's.

    Parameters
    ----------
    error
        An exception from the service, the library or the operating system.

    Returns
    -------
    ServiceError
        `error` itself if it is one; an `InternalError` if its type is unexpected.
    """
    match error:
        case ServiceError():
            return error
        case LimitError():
            return TooLargeError(str(error))
        case DeviceError():
            return UnavailableError(str(error))
        case IsomapError():
            return InvalidRequestError(str(error), getattr(error, "row", None))
        case OSError() if translated := translate_os_error(error):
            _log.error("the machine is at fault: %s", error)
            return translated
    _log.error("unexpected failure", exc_info=error)
    return InternalError("the service failed; its log has the cause, under this request's id")


def translate_os_error(error: OSError) -> ServiceError | None:
    """Return the error for an `errno` that the operator can fix, or None for any other."""
    cause = str(error.strerror)
    if error.errno in DISK_FULL_ERRNOS:
        return make_disk_full_error(cause)
    if error.errno in _READ_ONLY_ERRNOS:
        return UnavailableError(
            f"the store is read-only ({cause}); make it writable for the service's user"
        )
    if error.errno in _DISK_FAILURE_ERRNOS:
        return UnavailableError(f"the store's disk failed ({cause}); check the volume")
    return make_file_limit_error() if error.errno in _FILE_LIMIT_ERRNOS else None


def make_file_limit_error() -> UnavailableError:
    """Return the error for a process that has no file descriptors left."""
    return UnavailableError(
        "the service is at its limit of open files and connections; "
        "try again shortly, or raise `ulimit -Hn`"
    )


def make_disk_full_error(cause: str) -> DiskFullError:
    """Return the error for a full disk, with `cause` in its message."""
    return DiskFullError(f"the store's disk is full ({cause}); delete a model or add space")


def make_overloaded_error(limit: int, unit: str) -> OverloadedError:
    """Return the error for a concurrency limit of `limit` `unit`, such as 16 "unfinished jobs"."""
    return OverloadedError(f"the service is at its limit of {limit:,} {unit}; try again shortly")
