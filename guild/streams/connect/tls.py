"""The TLS options of a URL. They mean what they mean to redis-py, and have the same defaults."""

import os
import ssl
from collections.abc import Mapping

from guild.core.errors import InvalidValue
from guild.streams.connect.options import is_true, mistake
from guild.streams.connect.refusals import Rejection

# OpenSSL's numbers for the reasons that a certificate fails.
_WRONG_NAME = (62, 64)
_WRONG_TIME = (9, 10)
_NOT_STRICT = range(78, 95)


class WrongName(Rejection):
    """The certificate is trusted, but it is for another name."""


class Tls:
    def __init__(self, options: Mapping[str, str]) -> None:
        if is_true(options.get("ssl_validate_ocsp", "no")) or is_true(
            options.get("ssl_validate_ocsp_stapled", "no")
        ):
            raise mistake("Guild cannot check certificates by OCSP. Take out ssl_validate_ocsp")
        self._options = options
        checks = options.get("ssl_cert_reqs", "required").upper().removeprefix("CERT_")
        if checks not in ("REQUIRED", "OPTIONAL", "NONE"):
            raise mistake("ssl_cert_reqs is required, optional or none")
        self._mode = ssl.VerifyMode[f"CERT_{checks}"]
        self._included = _flags(options, "ssl_include_verify_flags")
        self._excluded = _flags(options, "ssl_exclude_verify_flags")
        self._min_version = _version(options["ssl_min_version"]) if "ssl_min_version" in options else None
        self._built: tuple[list[int], ssl.SSLContext] | None = None

    def context(self) -> ssl.SSLContext:
        """The context for a new connection. It is built again when a certificate or key has been renewed."""
        files = map(self._options.get, ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"))
        try:
            changed = [os.stat(file).st_ctime_ns for file in files if file]
            if self._built is None or self._built[0] != changed:
                self._built = changed, self._build()
        except (OSError, ValueError) as error:
            # A renewal replaces the files one by one, and the old context serves until they match again.
            if self._built is None:
                raise InvalidValue(
                    f"A certificate, key or cipher that the Redis URL names cannot be read: {error}."
                ) from None
        return self._built[1]

    def _build(self) -> ssl.SSLContext:
        context, option = ssl.create_default_context(), self._options.get
        context.check_hostname = is_true(option("ssl_check_hostname", "yes")) and self._mode != ssl.CERT_NONE
        context.verify_mode = self._mode
        context.verify_flags = (context.verify_flags | self._included) & ~self._excluded
        if any(authorities := [option(name) for name in ("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data")]):
            context.load_verify_locations(*authorities)
        if certificate := option("ssl_certfile"):
            # With no password at all, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(certificate, option("ssl_keyfile"), option("ssl_password", ""))
        if self._min_version is not None:
            context.minimum_version = self._min_version
        if ciphers := option("ssl_ciphers"):
            context.set_ciphers(ciphers)
        return context


def failed_handshake(error: OSError) -> Rejection:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return Rejection(
            f"took the connection, but did not finish the TLS handshake ({str(error) or 'no reply'}). "
            "If that port does not speak TLS, use redis:// in place of rediss://. If it does, check "
            "its TLS versions, its maxclients, and whether it wants ssl_certfile and ssl_keyfile."
        )
    kind, remedy = Rejection, "Name its authority in the URL, with ?ssl_ca_certs=/path/to/ca.pem."
    if error.verify_code in _WRONG_NAME:
        kind = WrongName
        remedy = (
            "Use a name that its certificate holds. Sentinels give names with `sentinel announce-hostnames "
            "yes`, and Cluster nodes with cluster-announce-hostname."
        )
    elif error.verify_code in _WRONG_TIME:
        remedy = "Renew its certificate, or set this machine's clock."
    elif error.verify_code in _NOT_STRICT:
        remedy = (
            "Python 3.13 and newer check certificates strictly. Issue them again with what is missing, "
            "or add ssl_exclude_verify_flags=VERIFY_X509_STRICT to the URL."
        )
    return kind(f"cannot be trusted: {str(error).rstrip('.')}. {remedy}", lasting=True)


def _flags(options: Mapping[str, str], option: str) -> ssl.VerifyFlags:
    flags, known = ssl.VerifyFlags(0), ssl.VerifyFlags.__members__
    for name in options.get(option, "").strip("[]").replace(",", " ").split():
        if name not in known:
            raise mistake(f"{option} takes a list of {', '.join(known)}")
        flags |= known[name]
    return flags


def _version(text: str) -> ssl.TLSVersion:
    for version in ssl.TLSVersion:
        if text in (version.name, str(version.value)):
            return version
    raise mistake("ssl_min_version is 771 for TLS 1.2, or 772 for TLS 1.3")
