"""Authentication and authorization. A route that is not listed here requires the API key."""

import re
from enum import Enum
from functools import lru_cache
from hmac import compare_digest

from app.errors import AuthenticationError, AuthorizationError
from app.request_records import current_request
from app.settings import Settings, is_loopback

_PUBLIC_ROUTES = re.compile(
    r"(GET|HEAD) /(|healthz|readyz|v2/health/\w+|openapi\.json|favicon\.ico|docs|(docs|static)/.+)"
)
_EMBED_ROUTES = re.compile(
    r"POST /(embed|predict)|GET /models/[^/]+|GET /v2"
    r"|(GET|POST) /v2/models/[^/]+(/versions/[^/]+)?(/ready|/infer)?"
)
_HOST_HEADER = re.compile(r"\[(.+)\](?::\d+)?|([^:]+)(?::\d+)?")


class Role(Enum):
    """What a caller has: no key, or one of the three keys. The API key has every role's rights."""

    PUBLIC = 0
    EMBED = 1
    ADMIN = 2
    METRICS = 3


_KEY_KINDS = {Role.ADMIN: "api", Role.EMBED: "embed", Role.METRICS: "metrics"}
_KEY_SCOPES = {
    Role.METRICS: "the metrics key only reads /metrics",
    Role.EMBED: "the embed key only embeds, predicts and describes a model's input",
}


@lru_cache(maxsize=64)
def get_required_role(method: str, path: str) -> Role:
    """Return the least privileged role that may request `path` with `method`."""
    request_line = f"{method} {path}"
    if _EMBED_ROUTES.fullmatch(request_line):
        return Role.EMBED
    if request_line == "GET /metrics":
        return Role.METRICS
    return Role.PUBLIC if _PUBLIC_ROUTES.fullmatch(request_line) else Role.ADMIN


class Authorizer:
    """Checks requests against the keys and the allowed origins in `settings`."""

    def __init__(self, settings: Settings) -> None:
        keys = {
            Role.ADMIN: settings.api_key,
            Role.EMBED: settings.embed_key,
            Role.METRICS: settings.metrics_key,
        }
        self._keys = [(role, key.encode()) for role, key in keys.items() if key]
        self._allowed_origins = {origin.encode() for origin in settings.allow_origin}
        self._allows_any_host = settings.open
        self._last_valid_host: bytes | None = None

    def authorize_request(self, method: str, path: str, headers: dict[bytes, bytes]) -> Role:
        """Call `require_role` with the role that an HTTP request for `path` needs."""
        return self.require_role(get_required_role(method, path), headers)

    def require_role(self, required_role: Role, headers: dict[bytes, bytes]) -> Role:
        """Return the caller's role. `headers` has lower-case names.

        Raises
        ------
        AuthenticationError
            If the route requires a key, and the key is missing or wrong.
        AuthorizationError
            If the key's role is insufficient, or no key is set and the request is cross-site.
        """
        if required_role is Role.PUBLIC:
            return required_role
        if not self._keys:
            self._reject_cross_site_request(headers)
            return Role.ADMIN
        role = self._authenticate_key(headers.get(b"authorization", b""))
        current_request.get().key_kind = _KEY_KINDS[role]
        if role is not required_role and role is not Role.ADMIN:
            raise AuthorizationError(f"{_KEY_SCOPES[role]}; use the API key")
        return role

    def _authenticate_key(self, authorization: bytes) -> Role:
        scheme, _, received_key = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise AuthenticationError("this call needs a key; send 'Authorization: Bearer KEY'")
        for role, key in self._keys:
            if compare_digest(received_key.strip(), key):
                return role
        raise AuthenticationError(
            "the key is wrong; ask the service's operator for the current one"
        )

    def _reject_cross_site_request(self, headers: dict[bytes, bytes]) -> None:
        """Without keys, this is the only protection from pages in the operator's browser."""
        host = headers.get(b"host", b"localhost")
        # DNS rebinding: a site that resolves its name to this machine becomes same-origin.
        if host != self._last_valid_host and not self._allows_any_host:
            match = _HOST_HEADER.fullmatch(host.decode("latin-1").lower())
            if not match or not is_loopback(match[1] or match[2]):
                raise AuthorizationError(
                    f"Host {host.decode('latin-1')!r:.80} is not this machine; "
                    "call localhost, or set ISOMAP_API_KEY to serve under another name"
                )
            self._last_valid_host = host
        fetch_site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
        if fetch_site is not None:
            is_cross_site = fetch_site not in (b"same-origin", b"none")
        else:
            is_cross_site = origin is not None and origin.partition(b"://")[2] != host
        if is_cross_site and origin not in self._allowed_origins:
            raise AuthorizationError(
                "the request comes from another site's page; add its origin with --allow-origin"
            )
