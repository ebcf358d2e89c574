"""The options that a URL may have: all that redis-py takes in one, and a few of Guild's own."""

from urllib.parse import parse_qsl

from guild.core.errors import InvalidValue, did_you_mean

_GENERAL = (
    "db", "host", "port", "path", "username", "password", "password_file", "credential_provider",
    "client_name", "socket_connect_timeout",
)  # fmt: skip
_TLS = (
    "ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password",
    "ssl_cert_reqs", "ssl_check_hostname", "ssl_include_verify_flags", "ssl_exclude_verify_flags",
    "ssl_min_version", "ssl_ciphers", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled",
    "ssl_ocsp_expected_cert", "ssl",
)  # fmt: skip
_SENTINEL = ("sentinel_username", "sentinel_password", "sentinel_password_file", "sentinel_ssl")
# These tune redis-py's own decoding, pools, retries and routing, and Guild does those jobs itself.
_IGNORED = (
    "decode_responses", "encoding", "encoding_errors", "protocol", "legacy_responses",
    "lib_name", "lib_version", "max_connections", "timeout", "single_connection_client",
    "socket_timeout", "socket_read_size", "socket_keepalive", "socket_keepalive_options", "socket_type",
    "health_check_interval", "retry_on_timeout", "retry_on_error",
    "orig_host_address", "orig_socket_timeout", "orig_socket_connect_timeout",
    "cluster_error_retry_attempts", "require_full_coverage", "reinitialize_steps", "read_from_replicas",
    "load_balancing_strategy", "dynamic_startup_nodes", "topology_refresh_min_interval",
)  # fmt: skip


def read_options(query: str, *, tls: bool, sentinel: bool) -> dict[str, str]:
    """The options that have a value. An unknown name is not quoted, since it may be part of a password."""
    known = [*_GENERAL, *(_TLS if tls else ()), *(_SENTINEL if sentinel else ())]
    options = dict(parse_qsl(query, keep_blank_values=True))
    for name in options.keys() - {*known, *_IGNORED}:
        if name in _TLS:
            raise mistake(f"{name} is a TLS option, and TLS options need rediss")
        if name in _SENTINEL:
            raise mistake(f"{name} needs redis+sentinel://")
        raise InvalidValue(
            f"The Redis URL has an unknown option.{did_you_mean(name, [*known, *_IGNORED])} This form takes "
            f"{', '.join(known)}, and ignores redis-py's options for decoding, pools and retries."
        )
    return {name: value for name, value in options.items() if value}


def is_true(text: str) -> bool:
    return text.lower() not in ("0", "f", "false", "n", "no", "off")


def mistake(problem: str) -> InvalidValue:
    return InvalidValue(f"The Redis URL is not valid: {problem}.")
