"""A commit stops taking changes once it is large, whatever its bytes are for."""

from functools import partial

from guild import Settings
from guild.core.directory import Directory
from guild.core.settings import MIB
from guild.handling.checkpoints import write_journal
from guild.outbound.batch import Batch
from guild.streams.keys import Keys
from guild.worker.partitions.committer import Change, build_commit


def test_the_results_of_many_steps_are_spread_over_commits():
    changes = [Change([partial(write_journal, "id", {f"o{slot}": bytes(MIB)})]) for slot in range(50)]
    batch = Batch(Keys("test"), Directory(), Settings(), strict=False)
    count, _, _ = build_commit(changes, batch)
    assert 1 < count < 10
