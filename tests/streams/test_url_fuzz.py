"""Whatever a URL holds, parsing it gives a location or an `InvalidValue`, and neither shows a password."""

from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from guild import InvalidValue
from guild.streams.connect.urls import parse_url
from tests.support.fuzzing import fuzz

SECRET = "s3cr3tword"
SAMPLES = [
    f"redis://user:{SECRET}@localhost:6379/0",
    f"rediss://localhost?password={SECRET}&ssl_cert_reqs=none&ssl_check_hostname=false",
    f"unix://:{SECRET}@/run/redis.sock?db=2",
    f"redis+sentinel://:{SECRET}@a:26379,[::1]/name/1?sentinel_password={SECRET}",
    f"redis+cluster://:{SECRET}@a:7000,b:7001",
]
PIECES = [
    *":/@?&=,[]%#. \n\0",
    "://",
    "%ff",
    "%00",
    "\ud800",
    "٣",
    "²",
    "0",
    "65536",
    "9" * 5000,
    "db=",
    "memory",
]

edits = st.tuples(st.integers(0, 90), st.integers(0, 4), st.sampled_from(PIECES) | st.text(max_size=2))
hosts = st.from_regex(r"[a-z0-9]{1,8}(\.[a-z0-9-]{1,8}){0,2}", fullmatch=True)
addresses = st.tuples(hosts, st.integers(1, 65535))


def parse_or_refuse(url):
    """All that would be shown of it."""
    try:
        location = parse_url(url)
    except InvalidValue as error:
        return str(error)
    assert all(host and 0 < port < 65536 for host, port in location.addresses)
    assert bool(location.addresses) == (location.kind in ("tcp", "sentinel", "cluster"))
    return f"{location} {location!r}"


@fuzz
@given(st.text())
def test_any_text_is_parsed_or_refused(text):
    for start in ("", "redis://", "unix://", "rediss+sentinel://a/"):
        parse_or_refuse(start + text)


@fuzz
@given(st.sampled_from(SAMPLES), st.lists(edits, max_size=3))
def test_a_mistyped_url_is_parsed_or_refused_without_being_quoted(url, edits):
    for position, length, piece in edits:
        url = url[:position] + piece + url[position + length :]
    shown = parse_or_refuse(url)
    assert SECRET not in shown or "Location(" in shown


@fuzz
@given(st.sampled_from(SAMPLES), st.lists(st.sampled_from(PIECES), max_size=3), st.booleans())
def test_a_password_that_should_have_been_escaped_is_never_shown(url, pieces, in_front):
    special = "".join(pieces)
    assert SECRET not in parse_or_refuse(
        url.replace(SECRET, special + SECRET if in_front else SECRET + special)
    )


@fuzz
@given(
    st.text(min_size=1), st.text(min_size=1), st.lists(addresses, min_size=1, max_size=3), st.integers(0, 99)
)
def test_escaped_parts_come_back_as_they_were(username, password, addresses, db):
    login = f"{quote(username, safe='')}:{quote(password, safe='')}"
    listed = ",".join(f"{host}:{port}" for host, port in addresses)
    location = parse_url(f"redis+sentinel://{login}@{listed}/name/{db}")
    assert (location.access.login.username, location.access.login.password) == (username, password)
    assert (location.addresses, location.name, location.db) == (tuple(addresses), "name", db)
