"""An engine's routes, reached over HTTP or through a callable."""

from __future__ import annotations

import functools
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, urlsplit

from weightcast import EngineError, UsageError
from weightcast._text import without_secrets

if TYPE_CHECKING:
    import httpx

# Takes a route and its arguments, and returns what the server's JSON reply would hold.
Call = Callable[[str, dict[str, Any]], Any]

# With these, a connection to a host that has vanished fails after a minute.
KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]

_CONNECT_SECONDS = 10.0
_MAX_QUOTE = 2000
_HEADER_VALUE = re.compile(r"([!-~]+([ \t]+[!-~]+)*)?")


class RefusalError(EngineError):
    """The server answered, with a status other than success."""

    status = 0


class HttpClient:
    def __init__(self, target: str | Call, headers: Mapping[str, str] | None = None) -> None:
        self.timeout = 120.0  # for a reply
        self.is_callable = callable(target)
        self._target = target
        self._headers = dict(headers or {})
        for name, value in self._headers.items():  # httpx would quote the value, which may be a key
            if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
                raise UsageError(
                    f"the {name} header or its key is not one line of ASCII; "
                    "strip any newline or space from its ends"
                )
        if callable(target):
            self.name = getattr(target, "__qualname__", type(target).__name__)
            return
        url = _split(target)
        if url is None:
            raise _refuse_url(str(target))
        self.name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"

    @property
    def identity(self) -> object:
        """Equal for two handles on one callable or one URL."""
        return self._target if callable(self._target) else self.name

    def get(self, route: str, *, query: Mapping[str, Any] | None = None) -> Any:
        return self._request("GET", route, None, query, blocks=False)

    def post(
        self,
        route: str,
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        blocks: bool = False,
    ) -> Any:
        """With `blocks`, the reply has no timeout here, since the caller keeps the deadline."""
        return self._request("POST", route, body, query, blocks)

    def _request(
        self,
        method: str,
        route: str,
        body: Mapping[str, Any] | None,
        query: Mapping[str, Any] | None,
        blocks: bool,
    ) -> Any:
        """Returns the reply's JSON, or its text if it has none."""
        if callable(self._target):
            return self._target(route, {**(query or {}), **(body or {})})

        import httpx

        try:
            with _client(os.getpid(), self.name.startswith("https:")).stream(
                method,
                self._target.rstrip("/") + route,
                params=query,
                json=body,
                headers=self._headers,
                timeout=httpx.Timeout(_CONNECT_SECONDS, read=None if blocks else self.timeout),
            ) as reply:
                if not reply.is_success:
                    quote = next(reply.iter_text(), "")[:_MAX_QUOTE]
                    refusal = RefusalError(f"{route} answered {reply.status_code}: {quote}")
                    refusal.status = reply.status_code
                    raise refusal
                reply.read()
        except httpx.HTTPError as error:
            raise EngineError(f"{route} got no reply ({type(error).__name__}: {error})") from error
        try:
            return reply.json()
        except ValueError:
            return reply.text


def bearer(key: str | None) -> dict[str, str]:
    """The headers that carry an API key."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def _refuse_url(text: str) -> UsageError:
    """The error quotes neither a password nor a query, which may hold a key."""
    scheme = match[0] if (match := re.match(r"\w+://", text)) else ""
    shown = scheme + without_secrets(text.removeprefix(scheme))
    advice = "; percent-encode any /, ? or # in its password" if "@" in text else ""
    if "?" in text or "#" in text:
        advice += "; leave out any query or fragment"
    return UsageError(f"{shown!r} is neither a URL such as http://host:8000 nor a callable{advice}")


def _split(target: object) -> SplitResult | None:
    """None unless a request can be sent to it."""
    import httpx

    # A route that followed a query or a fragment would become part of it.
    if not isinstance(target, str) or re.search(r"[\s?#]", target):
        return None
    try:
        url = urlsplit(target)
        httpx.URL(target).host.encode("idna")  # as the resolver will
        return url if url.scheme in ("http", "https") and url.hostname and url.port != 0 else None
    except (ValueError, httpx.InvalidURL):
        return None


@functools.cache
def _client(process: int, is_https: bool) -> httpx.Client:
    """Each request has a connection of its own, and a forked process has its own client.

    vLLM and SGLang close a connection 5 s after its last reply. One that has stalled for so long
    does that even if a new request is waiting, which would fail the update.
    """
    import httpx

    transport = httpx.HTTPTransport(
        # Loading the certificates takes 20 ms, which plain HTTP can spare.
        verify=is_https and httpx.create_ssl_context(),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        socket_options=KEEP_ALIVE,
    )
    # Proxy variables are meant for the internet, so they are ignored.
    return httpx.Client(transport=transport, trust_env=False)
