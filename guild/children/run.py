"""The worker's side of one run of a child's handler.

The rule of replay is that a handler gets one result at a time, and only when none of its own code can run.
So the journal's turns are held from the moment that a call has its result until the child has reported on
that result, and the calls in its report have been made.

The handler's own task reads the reports, and makes the sends. Each call that waits gets a task of its own.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, cast, get_args, get_type_hints

from pydantic import TypeAdapter

from guild.children import calls
from guild.children.control import RunControl
from guild.children.errors import StepError, TransientStepError, checked, for_child, from_child
from guild.children.process import Process
from guild.children.protocol import Call, Handle, Immediate, JsonSchema, Piece, Report, StepResult, Wait
from guild.children.supervisor import SHARED_CRASHES, Quarantine, Supervisor
from guild.core.context import Context
from guild.core.errors import GuildError, describe

_REPORT, _STEP_RESULT, _PIECE = TypeAdapter(Report), TypeAdapter(StepResult), TypeAdapter(Piece)
_WAITS = {op for shape in get_args(Wait) for op in get_args(get_type_hints(shape)["op"])}

_numbers = count(1)


@dataclass(slots=True)
class State:
    """An instance's state, as the child last reported it."""

    value: dict[str, Any] | None
    replaced: bool = False
    """Whether the worker has loaded another since, which the child is yet to get."""


class ChildRun:
    def __init__(
        self,
        supervisor: Supervisor,
        ctx: Context,
        control: RunControl,
        key: str,
        state: State,
        schemas: Mapping[str, JsonSchema],
    ) -> None:
        self._supervisor = supervisor
        self._ctx = ctx
        self._control = control
        self._key = key
        self._state = state
        self._schemas = schemas
        self._message = key, control.head["id"]
        self._number = next(_numbers)
        self._process: Process
        self._quarantine: Quarantine | None = None
        self._turn, self._reported = 0, -1
        self._busy = self._ended = False
        self._reports: deque[Any] = deque()
        self._results: deque[dict[str, Any]] = deque()
        self._wakeup: asyncio.Future[None] | None = None
        self._waits: dict[int, asyncio.Task[None]] = {}
        self._errors: dict[int, Exception] = {}
        self._steps: dict[int, asyncio.Queue[dict[str, Any] | None]] = {}
        """The steps that run in the child, each with its requests to stream. None stands for its result."""

    async def execute(self, handler: str, payload: Any) -> Any:
        supervisor, crashes = self._supervisor, self._supervisor.crashes.get(self._message)
        if crashes and crashes.times >= supervisor.most_crashes:
            del supervisor.crashes[self._message]
            raise self._control.poison(f"The child process died {crashes.times} times in this handler.")
        if crashes and crashes.times >= SHARED_CRASHES:
            self._quarantine = supervisor.enter_quarantine()
        try:
            process = supervisor.main.process
            if self._quarantine or process is None or process.died.done():
                process = await self._wait_for_process()
            self._process, process.runs[self._number] = process, self
            self._begin(handler, payload)
            try:
                return await self._follow()
            except asyncio.CancelledError:
                if self._control.stopped_for == "timeout":
                    await self._outwait_hang(process.request("ping", {}))
                raise
            finally:
                self._finish()
        finally:
            if self._quarantine:
                self._quarantine.release(self)
                supervisor.leave_quarantine(self._quarantine)

    async def _wait_for_process(self) -> Process:
        with self._control.off_the_clock():
            if self._quarantine:
                await self._quarantine.acquire(self)
            return await (self._quarantine or self._supervisor.main).running()

    def _begin(self, handler: str, payload: Any) -> None:
        head, self._state.replaced = self._control.head, False
        params: Handle = {
            "run": self._number,
            "handler": handler,
            "key": self._key,
            "payload": payload,
            "state": self._state.value,
            "now": self._control.now_ms(),
            # A service must not take the new charge of a retried dead letter for the refunded one.
            "seed": f"{self._supervisor.seed}/{self._key}\n{head['id']}\n{head.get('undone', '')}",
            "attempt": self._ctx.attempt,
            "message_id": head["id"],
            "conversation_id": head["conv"],
            "sender": head.get("sender"),
            "topic": head.get("topic"),
            "user_id": head.get("user"),
            "thread_id": head.get("thread"),
            "in_reply_to": head.get("re"),
            "audience": self._ctx.audience,
        }
        self._process.notify("handle", params)

    def _finish(self) -> None:
        """The handler is over. Its steps may go on, if the worker lets them finish."""
        self._control.release_turns()
        if self._ended:
            self._supervisor.crashes.pop(self._message, None)
        if self._waits or self._results or not self._ended:
            self._process.notify("end", {"run": self._number})
        self._ended, self._busy, self._reported = True, False, self._turn
        self._rest()

    # Turns

    async def _follow(self) -> Any:
        while True:
            if self._reports:
                report = checked(_REPORT, self._reports.popleft())
                self._reported, self._busy = report["turn"], report.get("busy", False)
                await self._make_calls(report.get("calls", []))
                if "returned" in report:
                    self._ended = True
                    return calls.answer_of(report["returned"])
                if "failed" in report or "invalid" in report:
                    self._ended = True
                    raise self._failure(report)
            elif self._reported < self._turn:
                await self._news()
            elif self._results:
                await self._resume(self._results.popleft())
            else:
                self._control.release_turns()
                self._rest()
                await (self._join_calls() if self._waits and not self._busy else self._news())

    def _news(self) -> asyncio.Future[None]:
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup

    async def _join_calls(self) -> None:
        """`guild.journal.activity` knows this function: in it, a handler waits for its calls alone."""
        await self._news()

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)

    async def _resume(self, result: dict[str, Any]) -> None:
        await self._claim_process()
        self._turn += 1
        if self._state.replaced:
            result["state"], self._state.replaced = self._state.value, False
        now = self._control.now_ms()
        self._process.notify("resume", {"run": self._number, "turn": self._turn, "now": now, **result})

    def _failure(self, report: Report) -> Exception:
        if "invalid" in report:
            return self._control.invalid(report["invalid"])
        causes = [self._errors[call] for call in report.get("causes", ()) if call in self._errors]
        return from_child(report["failed"], causes)

    # Calls

    async def _make_calls(self, made: list[Call]) -> None:
        for call in made:
            if call["op"] == "set_state":
                if not self._state.replaced:
                    self._state.value = call["state"]
            elif call["op"] == "withdraw":
                if task := self._waits.pop(call["call"], None):
                    task.cancel()
            elif call["op"] in _WAITS:
                self._control.hold_turns()
                waiting: Any = self._wait(cast(Wait, call))
                waiting.__name__ = call["op"]  # The journal names the task by this.
                self._waits[call["id"]] = asyncio.create_task(waiting)
                await asyncio.sleep(0)  # It commits the state and the sends as they are at this point.
            elif "id" in call:
                try:
                    value = await calls.make_at_once(self._ctx, cast(Immediate, call))
                except GuildError as error:
                    self._results.append(self._failed(call["id"], error))
                else:
                    self._results.append({"call": call["id"], "value": value})
            else:
                await calls.make_at_once(self._ctx, call)

    async def _wait(self, call: Wait) -> None:
        number = call["id"]

        async def run_step() -> Any:  # The journal would compare a partial's arguments, and ids may shift.
            return await self._run_step(number)

        on_agree = partial(self._give, {"call": number, "agreed": True})
        try:
            value = await calls.wait(self._ctx, call, self._schemas, run_step, on_agree)
        except Exception as error:
            self._give(self._failed(number, error))
        else:
            self._give(
                {"call": number, **value} if call["op"] == "step" else {"call": number, "value": value}
            )
        self._waits.pop(number, None)

    def _failed(self, call: int, error: Exception) -> dict[str, Any]:
        self._errors[call] = error
        return {"call": call, "error": for_child(error)}

    def _give(self, result: dict[str, Any]) -> None:
        if not self._ended:
            self._control.hold_turns()
            self._results.append(result)
            self._wake()

    # Steps

    async def _run_step(self, call: int) -> Any:
        """Returns an object with a `value` or without one, since a language may tell null from nothing."""
        await self._claim_process()
        address = {"run": self._number, "call": call}
        requests = self._steps[call] = asyncio.Queue()
        answer = self._process.request("step", address)
        answer.add_done_callback(lambda _: requests.put_nowait(None))
        try:
            while request := await requests.get():
                await self._stream(request)
        except asyncio.CancelledError:
            answer.cancel()
            await self._outwait_hang(self._process.request("abort", address))
            raise
        finally:
            del self._steps[call]
            while not requests.empty():
                self._process.respond(requests.get_nowait() or {})
            self._rest()
        result = checked(_STEP_RESULT, answer.result())
        if "error" in result:
            raise (StepError if result.get("final") else TransientStepError)(result["error"])
        return {"value": result["value"]} if "value" in result else {}

    async def _stream(self, request: dict[str, Any]) -> None:
        problem = ""
        try:
            await self._ctx.stream(checked(_PIECE, request["params"])["text"])
        except GuildError as error:
            problem = describe(error)
        finally:
            self._process.respond(request, problem)

    # The process

    def receive(self, message: dict[str, Any]) -> None:
        if message["method"] == "report":
            self._reports.append(message["params"])
            self._wake()
        elif message["method"] == "stream" and (step := self._steps.get(message["params"]["call"])):
            step.put_nowait(message)
        else:
            self._process.respond(message, "There is no such method, or the step is over.")

    @property
    def _is_active(self) -> bool:
        return self._reported < self._turn or self._busy or bool(self._steps)

    def process_died(self) -> None:
        """A run that only waits is not to blame. It starts over once it has something to do."""
        if self._is_active:
            self._supervisor.blame(self._message, self._turn)
            self._control.start_over()

    async def _claim_process(self) -> None:
        """Call it before the child is given work for this run."""
        if self._quarantine and not self._process.died.done():
            with self._control.off_the_clock():
                await self._quarantine.acquire(self)
        if self._process.died.done():
            self._control.start_over()
            await asyncio.get_running_loop().create_future()

    def _rest(self) -> None:
        if not self._is_active:
            if self._quarantine:
                self._quarantine.release(self)
            if self._ended:
                self._process.runs.pop(self._number, None)

    async def _outwait_hang(self, answer: asyncio.Future[Any]) -> None:
        """A timeout says nothing about this message if the child hangs. Its death then restarts the run."""
        answer.add_done_callback(asyncio.Future.exception)  # An error is as good a sign of life.
        if self._control.stopped_for != "abandoned":
            await asyncio.wait([answer, self._process.died], return_when=asyncio.FIRST_COMPLETED)
