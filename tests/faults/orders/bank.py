"""The flaky bank, which also runs the warehouse: `python -m tests.faults.orders.bank SEED PORT LEDGER URL`.

A call is one connection, with a line of JSON each way. The bank acts once for a key, and enforces nothing
else: it only writes down what it sees. It goes on from whatever its ledger holds, and ends with its stdin.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from guild import Guild, RawMessage, Unavailable
from tests.faults.orders.plan import chance, fate
from tests.support.ports import HOST

UNDOES = {"release": "reserve", "refund": "charge", "recall": "ship"}
LIMITED = ("charge", "refund")

_TROUBLES = {None: 80, "fails": 10, "fails after acting": 9.5, "hangs after acting": 0.5}
_MOST_TROUBLES = 3
"""For one key, so that bad luck alone never uses up an order's attempts."""
_REFUSALS = {("sold out", "reserve"), ("unshippable", "ship")}


def read_ledger(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


class Bank:
    def __init__(self, seed, ledger, guild, tasks):
        self._seed, self._ledger, self._guild, self._tasks = seed, ledger, guild, tasks
        self._done, self._calls, self._open = set(), Counter(), 0

    def go_on_from(self, rows):
        answered = {row["key"] for row in rows if row["what"] == "answer"}
        for row in rows:
            if row.get("acted"):
                self._done.add((row["what"], row["key"]))
                if row["what"] == "charge" and row["key"] not in answered:
                    self._tasks.create_task(self._answer(row["order"], row["key"]))

    async def serve(self, reader, writer):
        with suppress(ConnectionError):
            if (line := await reader.readline()).endswith(b"\n"):
                call = json.loads(line)
                limited = call["what"] in LIMITED
                self._open += limited
                try:
                    reply, seconds = self._act(**call)
                    # A call is over when it is answered, or when its caller has hung up.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(reader.read(), seconds)
                finally:
                    self._open -= limited
                writer.write(f"{reply}\n".encode())
        writer.close()

    def _act(self, what, key, order):
        self._calls[what, key] += 1
        number, destiny = self._calls[what, key], fate(self._seed, order)
        dice = chance(self._seed, f"{what} {order} {number}")
        [trouble] = dice.choices(list(_TROUBLES), _TROUBLES.values()) if number <= _MOST_TROUBLES else [None]
        if (destiny, what) == ("bank down", "charge"):
            trouble = dice.choice(("fails", "fails after acting"))
        undone = any((undo, key) in self._done for undo in UNDOES)
        refused = what not in UNDOES and (undone or (destiny, what) in _REFUSALS)
        acted = not (refused or trouble == "fails" or (what, key) in self._done)
        self._write(what, key, order, acted=acted, trouble=trouble, open=self._open)
        if acted:
            self._done.add((what, key))
            if what == "charge":
                self._tasks.create_task(self._answer(order, key))
        seconds = (
            None if trouble == "hangs after acting" else dice.uniform(0, 0.3 if what == "ship" else 0.04)
        )
        return "refused" if refused else "failed" if trouble else "ok", seconds

    async def _answer(self, order, key):
        """Half of the answers leave at once, and so can overtake the reply to their charge."""
        if (destiny := fate(self._seed, order)) == "unanswered":
            return None
        await asyncio.sleep(chance(self._seed, f"answer {order}").uniform(-0.5, 0.5))
        answer = RawMessage("Declined" if destiny == "declined" else "Settled", {"charge": key})
        while True:
            with suppress(Unavailable):
                await self._guild.send(f"order/{order}", answer, idempotency_key=key)
                return self._write("answer", key, order)

    def _write(self, what, key, order, **more):
        row = {"at": time.time(), "what": what, "key": key, "order": order, **more}
        print(json.dumps(row), file=self._ledger, flush=True)


async def main(seed, port, path, url):
    with path.open("a") as ledger:
        async with Guild.connect("chaos", url) as guild, asyncio.TaskGroup() as tasks:
            bank = Bank(seed, ledger, guild, tasks)
            bank.go_on_from(read_ledger(path))
            await asyncio.start_server(bank.serve, HOST, port, backlog=1024)
            print("ready", flush=True)
            await asyncio.to_thread(sys.stdin.read)
            raise SystemExit


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]))
