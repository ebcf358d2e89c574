"""What the adapters share: their options, and the steps and approvals that they make with them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

from guild.builtin.model_turns import Approvers, approver_ids, check_approvers, count_use, seek_approval
from guild.core.context import Context
from guild.core.durations import Duration, seconds
from guild.core.extras import install_hint
from guild.core.users import ToolUse
from guild.core.workflows.limits import LimitName

T = TypeVar("T")

Approval = Approvers | Callable[[str, dict[str, Any]], Approvers | None]


@dataclass(frozen=True, slots=True)
class Options:
    approval: Approval
    approval_timeout: Duration
    limit: LimitName | None
    stream: bool

    def __post_init__(self) -> None:
        seconds(self.approval_timeout)
        if not callable(self.approval):
            check_approvers(self.approval)

    def streams_to(self, ctx: Context) -> bool:
        return self.stream and ctx.audience is not None

    async def refusal_of(self, use: ToolUse, ctx: Context) -> str:
        """Have a call approved. If it is not, this returns what to tell the model."""

        async def choose() -> list[str] | None:
            who = self.approval(use.name, use.arguments) if callable(self.approval) else self.approval
            return approver_ids(who, ctx)

        # In a step, so that a deploy may change the approvers while a question is open.
        user_ids = await step(ctx, f"approvers of {use.name} {use.id}", choose)
        if refusal := await seek_approval(ctx, use, user_ids, self.approval_timeout, use.arguments):
            await ctx.show(use.model_copy(update={"status": "refused"}))
        return refusal


async def step(ctx: Context, name: str, fn: Callable[[], Awaitable[T]], **options: Any) -> T:
    """A step whose name may come again. It has no arguments, since a deploy may change prompts and tools."""
    return await ctx.step(f"{name} #{count_use(ctx, name)}", fn, **options)


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This needs Guild's extra {extra!r}. Run: {install_hint(extra)}", name=module
        )
