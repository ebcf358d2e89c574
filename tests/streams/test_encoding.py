"""How commands and batches of effects are written for Redis."""

import hiredis
from hypothesis import given, settings
from hypothesis import strategies as st

from guild.streams.wire import pack

values = st.binary(max_size=20) | st.sampled_from([b"", b"\r\n", b"$2\r\n", b"x" * 5000])
commands = st.lists(values | st.text(max_size=5) | st.integers(), max_size=4).map(lambda rest: ("DO", *rest))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(commands, st.lists(values, max_size=12), commands)
def test_a_list_at_the_end_of_a_command_is_written_as_further_arguments(command, more, following):
    expected = hiredis.pack_command((*command, *more)) + hiredis.pack_command(following)
    assert pack([(*command, more), following]) == expected
