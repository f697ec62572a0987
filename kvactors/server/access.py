"""Decides who may use the server, by the Host and Origin that a request names, and by its API key."""

import functools
import hashlib
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from kvactors.errors import InvalidRequest
from kvactors.server.errors import ApiError

_STRETCHING_ROUNDS = 100_000


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Sites:
    """Keeps web pages from using a local server through their visitor's browser.

    A page that calls directly sends its Origin. A page that points its own DNS name here sends that as Host.
    """

    def __init__(self, hosts: Iterable[str] | None, origins: Iterable[str]) -> None:
        self._hosts = None if hosts is None else {_host(name) or name for name in hosts}
        self._origins = sorted({origin.lower().removesuffix("/") for origin in origins})
        for origin in self._origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                raise InvalidRequest(f"{origin!r} is not an origin, such as https://app.example.com.")

    def check(self, scope: Scope, headers: Headers) -> None:
        local = is_loopback((scope.get("server") or [None])[0])
        host, allowed = headers.get("host", "localhost").lower(), self._hosts or ()
        if (local or allowed) and not (is_loopback(name := _host(host)) or name in allowed or "*" in allowed):
            advice = "Name it with --allow-host, or in allowed_hosts."
            raise ApiError(403, f"The Host {host!r:.200} is refused. {advice}", code="host_not_allowed")
        if (origin := headers.get("origin")) is None or "*" in self._origins:
            return
        site = origin.lower().partition("://")[2]
        if not (site == host or origin.lower() in self._origins or (local and is_loopback(_host(site)))):
            advice = "Name it with --allow-origin, or in allowed_origins."
            raise ApiError(403, f"The Origin {origin!r:.200} is refused. {advice}", code="origin_not_allowed")


class ApiKeys:
    """Turns a request's key into its tenant: a name for the key that is safe to store, and never changes."""

    def __init__(self, keys: list[str] | None) -> None:
        if keys is not None and not (keys and all(re.fullmatch("[!-~]+", key) for key in keys)):
            raise InvalidRequest("Give at least one API key, each of printable ASCII without spaces.")
        # Keys are looked up by digest, so that the time taken says nothing about how close a guess was.
        self._digests = {hashlib.sha256(key.encode()).digest() for key in keys or ()}
        self.tenant_count = len(self._digests) or 1

    def tenant(self, headers: Headers) -> str:
        """Returns the request's tenant, which is empty if the server has no keys."""
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send x-api-key, and may have a stray key of another service in the other header.
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        for key in keys:
            if (digest := hashlib.sha256(key.strip().encode()).digest()) in self._digests:
                return _stretched(digest)
        advice = "Send an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(
            401, "The API key is wrong." if any(keys) else advice, headers={"www-authenticate": "Bearer"}
        )


@functools.cache
def _stretched(digest: bytes) -> str:
    """Stretches a key's digest, so that a copy of the store is of little use for guessing a weak key."""
    return hashlib.pbkdf2_hmac("sha256", digest, b"kvactors tenant", _STRETCHING_ROUNDS, 16).hex()


def _host(authority: str) -> str | None:
    """Returns the host without its port or brackets."""
    try:
        return None if "@" in authority else urlsplit(f"//{authority}").hostname
    except ValueError:
        return None
