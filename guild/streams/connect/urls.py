"""Reads the URL of a server, a Sentinel set, a Cluster or the in-memory stand-in."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from guild.streams.connect.logins import Login
from guild.streams.connect.options import is_true, mistake, read_options
from guild.streams.connect.tls import Tls

Kind = Literal["tcp", "unix", "sentinel", "cluster", "memory"]
Address = tuple[str, int]

_SCHEMES: dict[str, Kind] = {
    "redis": "tcp",
    "rediss": "tcp",
    "unix": "unix",
    "redis+sentinel": "sentinel",
    "rediss+sentinel": "sentinel",
    "redis+cluster": "cluster",
    "rediss+cluster": "cluster",
    "memory": "memory",
}
_URL = re.compile(r"([^:/]*)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
_ADDRESS = re.compile(
    r"(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{0,5}))?", re.ASCII
)


@dataclass(frozen=True)
class Access:
    """How to get into a server once its address is known."""

    login: Login = field(default_factory=Login)
    tls: Tls | None = None
    connect_timeout: float | None = None


@dataclass(frozen=True)
class Location:
    """Where Redis is. Its text and its repr hold no credentials."""

    kind: Kind
    addresses: tuple[Address, ...] = ()
    name: str = ""
    """The socket's path, the Sentinel service, or the name of an in-memory server."""
    db: int = 0
    client_name: str = field(default="", repr=False)
    access: Access = field(default_factory=Access, repr=False)
    sentinel_access: Access = field(default_factory=Access, repr=False)

    def __str__(self) -> str:
        hosts = ",".join(f"{host}:{port}" for host, port in self.addresses)
        return {"memory": "memory://", "unix": self.name, "tcp": hosts}.get(self.kind, f"{self.kind} {hosts}")

    @property
    def user(self) -> str:
        """The user's name, as an error shows it."""
        login = self.access.login
        return "<user>" if login.provider else login.username or "default"


def parse_url(url: str) -> Location:
    """Errors never quote the URL: a mistyped one may hold its password anywhere."""
    match = _URL.fullmatch(url.strip()) if isinstance(url, str) and url.strip().isprintable() else None
    if not match or match[1].lower() not in _SCHEMES:
        raise mistake(f"it must start with one of {', '.join(f'{scheme}://' for scheme in _SCHEMES)}")
    scheme, credentials, hosts, path, query = (part or "" for part in match.groups())
    kind, secure = _SCHEMES[scheme.lower()], scheme.lower().startswith("rediss")
    if kind == "memory":
        return Location(kind, name=hosts + path)

    options = read_options(query, tls=secure, sentinel=kind == "sentinel")
    tls, timeout = Tls(options) if secure else None, _seconds(options.get("socket_connect_timeout"))
    access, client_name = Access(_login(credentials, options), tls, timeout), options.get("client_name", "")
    if kind == "unix":
        path = unquote(path) or options.get("path", "")
        if hosts not in ("", "localhost") or not path:
            raise mistake("a socket needs its absolute path, as in unix:///run/redis.sock")
        return Location(kind, (), path, _database(options.get("db", "")), client_name, access)

    if kind == "tcp" and "," in hosts:
        raise mistake("several hosts need redis+sentinel:// or redis+cluster://")
    if kind == "tcp" and hosts[:1] in ("", ":"):
        host = options.get("host", "localhost")
        hosts = (f"[{host}]" if ":" in host else host) + hosts
    port = options.get("port", "26379" if kind == "sentinel" else "6379")
    addresses = tuple(_address(host, port) for host in hosts.split(","))
    name, db = "", path.strip("/")
    if kind == "sentinel":
        name, _, db = db.partition("/")
        if not name:
            raise mistake("it needs the service's name, as in redis+sentinel://h1:26379,h2:26379/name")
    if (number := _database(options.get("db", db))) and kind == "cluster":
        raise mistake("a Cluster has only database 0")
    sentinel_tls = tls if is_true(options.get("sentinel_ssl", "yes")) else None
    if is_true(options.get("sentinel_ssl", "no")) and not secure:
        raise mistake("sentinel_ssl needs rediss+sentinel://")
    sentinel_access = Access(_sentinel_login(options), sentinel_tls, timeout)
    return Location(kind, addresses, unquote(name), number, client_name, access, sentinel_access)


def _login(credentials: str, options: dict[str, str]) -> Login:
    username, _, password = credentials.partition(":")
    login = Login(
        options.get("username", unquote(username)),
        options.get("password", unquote(password)),
        options.get("password_file", ""),
        options.get("credential_provider", ""),
    )
    if sum(map(bool, (login.password, login.password_file, login.provider))) > 1:
        raise mistake("give only one of a password, password_file and credential_provider")
    return login


def _sentinel_login(options: dict[str, str]) -> Login:
    return Login(
        options.get("sentinel_username", ""),
        options.get("sentinel_password", ""),
        options.get("sentinel_password_file", ""),
        remedy="The sentinels have a login of their own. Give it with ?sentinel_password=, and "
        "sentinel_username if they have users.",
    )


def _address(text: str, default_port: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    port = match[3] or default_port if match else ""
    if not match or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise mistake("it needs host or host:port. In a password, write '/' as %2F and '?' as %3F")
    return (match[1] or match[2]).replace("%25", "%"), int(port)


def _database(text: str) -> int:
    if not re.fullmatch(r"[0-9]{0,9}", text):
        raise mistake("the database must be a number, as in redis://host:6379/0")
    return int(text or 0)


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise mistake("socket_connect_timeout is a number of seconds above 0")
