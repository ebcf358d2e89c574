"""The requests and responses that the errors of HTTP clients carry.

A response keeps its status, headers and body. A request keeps its method and address. Cookies, a
password in the address, and a request's headers and body are left out: Redis holds no secrets.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_PACKAGES = {"httpx": "httpx", "httpx2": "httpx", "requests": "requests", "http": "http"}


def take_apart(value: Any) -> dict[str, Any] | None:
    """None for a value of any other class."""
    match _kind(type(value)):
        case "httpx.Request" | "requests.PreparedRequest":
            return {"method": value.method, "url": _without_password(value.url)}
        case "httpx.Response":
            parts = {"status": value.status_code, "headers": _public(value.headers.multi_items())}
            parts["reason"] = value.extensions.get("reason_phrase")
            with suppress(RuntimeError):  # A streamed body may not have been read.
                parts["content"] = value.content
            with suppress(RuntimeError):
                parts["request"] = value.request
            return parts
        case "requests.Response":
            return {
                "status_code": value.status_code,
                "reason": value.reason,
                "encoding": value.encoding,
                "url": _without_password(value.url),
                "headers": _public(value.headers.items()),
                "request": value.request,
                # Asking for `content` would read a streamed body, and block.
                "_content": value._content or b"",
            }
        case "http.HTTPMessage":
            return {"headers": _public(value.items())}
    return None


def put_together(cls: Any, parts: dict[str, Any]) -> Any:
    match _kind(cls):
        case "httpx.Request":
            return cls(parts["method"], parts["url"])
        case "httpx.Response":
            extensions = {"reason_phrase": parts["reason"]} if parts["reason"] else {}
            content, request = parts.get("content", b""), parts.get("request")
            made = cls(parts["status"], content=content, request=request, extensions=extensions)
            # The body is decoded already, so it must not meet a Content-Encoding while it is being read.
            made.headers = type(made.headers)(parts["headers"], encoding="utf-8")
        case "requests.PreparedRequest":
            made = cls()
            made.method, made.url = parts["method"], parts["url"]
            made.prepare_headers({})
        case "requests.Response":
            made = cls()
            made.headers.update(parts.pop("headers"))
            vars(made).update(parts, _content_consumed=True)
        case "http.HTTPMessage":
            made = cls()
            for name, value in parts["headers"]:
                made[name] = value
        case _:
            raise TypeError(f"{cls.__name__} is not part of an HTTP exchange.")
    return made


def _kind(cls: type) -> str:
    return f"{_PACKAGES.get(cls.__module__.partition('.')[0])}.{cls.__name__}"


def _public(headers: Any) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() != "set-cookie"]


def _without_password(url: object) -> str | None:
    if url is None:
        return None
    parts = urlsplit(str(url))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
