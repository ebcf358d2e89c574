"""The three ways in which providers sign a webhook's delivery. Each is an HMAC-SHA256 over the raw bytes."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from hashlib import sha256

from guild.gateway.identity import unauthorized
from guild.spec.gateway import Verification

TOLERANCE = 300
"""Seconds by which a signed timestamp may be off. Both Stripe's libraries and the standard's use this."""


def signing_key(scheme: Verification, secret: str) -> bytes:
    """Empty if the secret cannot be one of this scheme."""
    if scheme != "standard":
        return secret.encode(errors="surrogateescape")
    encoded = secret.strip().removeprefix("whsec_")
    try:
        return b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        return b""


def verify(scheme: Verification, key: bytes, headers: Mapping[str, str], body: bytes, now: float) -> None:
    """Raise a 401 unless the delivery was signed with this key, and lately if the scheme says when."""
    match scheme:
        case "standard":
            delivery, stamp = _header(headers, "webhook-id"), _header(headers, "webhook-timestamp")
            mac = hmac.digest(key, b".".join((delivery, stamp, body)), sha256)
            _check_signature(b"v1," + b64encode(mac), _header(headers, "webhook-signature").split())
            _check_time(stamp, now)
        case "stripe":
            parts = [part.strip() for part in _header(headers, "stripe-signature").split(b",")]
            stamp = next((part[2:] for part in parts if part.startswith(b"t=")), b"")
            mac = hmac.digest(key, b".".join((stamp, body)), sha256)
            _check_signature(f"v1={mac.hex()}".encode(), parts)
            _check_time(stamp, now)
        case "github":
            mac = hmac.digest(key, body, sha256)
            _check_signature(f"sha256={mac.hex()}".encode(), [_header(headers, "x-hub-signature-256")])


def _header(headers: Mapping[str, str], name: str) -> bytes:
    if not (value := headers.get(name)):
        raise unauthorized(f"The delivery lacks the header {name}.")
    return value.encode("latin-1")


def _check_signature(expected: bytes, offered: Iterable[bytes]) -> None:
    """While a secret is being rotated, a provider offers a signature for each."""
    if not any(hmac.compare_digest(expected, each) for each in offered):
        raise unauthorized(
            "The signature does not match. Check the secret, and that no proxy alters the body."
        )


def _check_time(stamp: bytes, now: float) -> None:
    if not stamp.isdigit() or abs(float(stamp) - now) > TOLERANCE:
        raise unauthorized(f"The delivery's timestamp is not within {TOLERANCE} s of the gateway's clock.")
