"""What workers call the bank's process with, in place of the example's stand-ins."""

import asyncio
import json
import secrets

from guild import Refused
from tests.support.ports import HOST


class Client:
    def __init__(self, port):
        self._port = port

    async def reserve(self, key, order, item):
        await self._call("reserve", key, order)

    async def charge(self, key, order, cents):
        await self._call("charge", key, order)
        return key

    async def ship(self, key, order):
        await self._call("ship", key, order)

    async def release(self, key, order):
        await self._call("release", key, order)

    async def refund(self, key, order):
        await self._call("refund", key, order)

    async def recall(self, key, order):
        await self._call("recall", key, order)

    async def _call(self, what, key, order):
        reader, writer = await asyncio.open_connection(HOST, self._port)
        try:
            writer.write(json.dumps({"what": what, "key": key, "order": order}).encode() + b"\n")
            reply = await reader.readline()
        finally:
            writer.close()
        if reply == b"refused\n":
            raise Refused(f"no {what} for this order")
        if reply != b"ok\n":
            raise ConnectionError(f"the {what} failed")


class CarelessClient(Client):
    """It charges under a new key each time. So a retry charges again, and a refund misses its charge."""

    async def charge(self, key, order, cents):
        return await super().charge(secrets.token_hex(), order, cents)
