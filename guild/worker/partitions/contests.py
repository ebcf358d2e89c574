"""Applies a handler's `busy=` policy to the requests that compete for it at one instance."""

from guild.core.blueprint import Handler
from guild.core.outcomes import Failure
from guild.handling.mailbox import Delivery


class Contests(dict[str, Delivery]):
    """The request that each handler is working on, or will be."""

    __slots__ = ()

    def loser(self, request: Delivery, handler: Handler, address: str) -> tuple[Delivery, Failure] | None:
        """The request that must end because this one has come, and how it ends."""
        holder = self.get(handler.name)
        contested = holder is not None and not (holder.finished or holder.overruled_with)
        if contested and handler.mark.busy == "reject":
            return request, Failure(kind="busy", message=f"{address} is busy with another request.")
        self[handler.name] = request
        if holder and contested:
            return holder, Failure(kind="superseded", message=f"A newer request to {address} won.")
        return None
