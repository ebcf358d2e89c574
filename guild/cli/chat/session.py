"""One user's chat, a thread at a time: their lines go in as turns and answers, and their events come out.

A line is read only while no turn is open, or while a question is. So piped lines meet the same
turns and questions as typed ones would.
"""

import asyncio
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from guild.api.guild import Guild
from guild.cli.chat.fallback_worker import settle
from guild.cli.chat.forms import Form
from guild.cli.chat.line_reader import open_line_reader
from guild.cli.chat.screen import Screen, words_for
from guild.cli.chat.threads import HELP, list_threads, thread_of
from guild.cli.exit_codes import INTERRUPTED
from guild.client.users import Thread, User
from guild.core.errors import GuildError, InvalidValue, QuestionClosed
from guild.core.outcomes import Chunk, Reset
from guild.core.users import Question, SystemAlert, UserChatResponse, UserEvent

_LAST_WORDS = 0.2
_RECALLED_ENTRIES = 20


@dataclass(slots=True)
class _Asked:
    question: Question
    form: Form


class Chat:
    def __init__(self, guild: Guild, user_id: str, target: str | None) -> None:
        self._guild = guild
        self._user = guild.user(user_id)
        self._target = target
        self._screen = Screen()
        self._interrupted = asyncio.Event()
        self._input = open_line_reader(self._interrupted.set)
        self._events = self._user.events()
        self._thread: Thread | User = self._user
        self._thread_id: str | None = None
        self._turn: str | None = None
        """The conversation of the open turn."""
        self._cancelled: str | None = None
        self._questions: list[_Asked] = []
        """The first is the one that the next line answers."""
        self._seen: set[str] = set()

    async def run(self, thread_id: str | None) -> int:
        """Run the chat and return its exit code. A turn that ends in an alert does not count as a failure."""
        if self._input.interactive:
            self._screen.note(
                f"You are {self._user.id} in {self._guild.id}. Ctrl-C cancels a turn, Ctrl-D leaves, "
                "and /help lists the commands."
            )
        await self._enter(thread_id)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._interrupted.set)
        try:
            if not await self._converse():
                return INTERRUPTED
        finally:
            loop.remove_signal_handler(signal.SIGINT)
        if not self._input.interactive:
            await self._hear_out()
        if self._questions:
            self._screen.note("The question stays open for your next chat.")
        return 0

    async def _enter(self, thread_id: str | None) -> None:
        """Go to a thread, and follow the events from the end of its transcript."""
        thread = thread_of(self._user, thread_id)
        transcript = await thread.transcript()
        turns, questions = await thread.turns(), await self._user.questions()
        self._events = self._user.events(transcript.cursor)
        self._thread, self._thread_id, self._turn = thread, thread_id, None
        self._questions, self._seen = [], set()
        if self._input.interactive:
            self._screen.transcript(transcript, self._user.id, _RECALLED_ENTRIES)
        for question in questions:
            self._offer(question)
        # A turn that has stopped at a question is taken up, so the line after the answer waits for its end.
        if any(asked.question.conversation_id in turns[:1] for asked in self._questions):
            self._turn = turns[0]

    async def _converse(self) -> bool:
        """Take turns until the input ends (True), or until a Ctrl-C finds nothing to cancel (False)."""
        event: asyncio.Future[UserEvent] = asyncio.ensure_future(anext(self._events))
        interrupt = asyncio.create_task(self._interrupted.wait())
        line: asyncio.Task[str | None] | None = None
        try:
            while True:
                if self._turn is None or self._questions:
                    line = line or asyncio.create_task(self._input.read(self._prompt))
                elif line and not line.done():
                    await _end(line)
                    line = None
                waits: list[asyncio.Future[Any]] = [event, interrupt, *([line] if line else [])]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                if interrupt.done():
                    self._interrupted.clear()
                    interrupt = asyncio.create_task(self._interrupted.wait())
                    if self._turn in (None, self._cancelled):
                        return False
                    self._cancelled = self._turn
                    await self._thread.cancel()
                elif line and line.done():
                    typed, line = line.result(), None
                    if typed is None or typed.strip() == "/quit":
                        return True
                    events = self._events
                    await self._take(typed)
                    if self._events is not events:
                        await _end(event)
                        await events.aclose()
                        event = asyncio.ensure_future(anext(self._events))
                else:
                    self._show(event.result())
                    event = asyncio.ensure_future(anext(self._events))
                    self._input.refresh()
        finally:
            await _end(event, interrupt, *([line] if line else []))
            if not event.cancelled() and not event.exception():
                self._show(event.result())

    async def _hear_out(self) -> None:
        await settle(self._guild)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS):
                async for event in self._events:
                    self._show(event)

    def _prompt(self) -> str:
        if self._questions:
            return self._questions[0].form.prompt
        return f"{self._user.id} in {self._thread_id}" if self._thread_id else self._user.id

    async def _take(self, line: str) -> None:
        try:
            if await self._obey(line):
                return
            if self._questions:
                await self._answer(self._questions[0], line)
            elif line.strip():
                self._turn = (await self._thread.send(line, target=self._target)).conversation_id
        except GuildError as error:
            # At a prompt the line is still in the history, to be sent again.
            if not self._input.interactive and not isinstance(error, InvalidValue):
                raise
            self._screen.line(f"! {error}", "yellow")

    async def _obey(self, line: str) -> bool:
        """Carry out a command. Any other line, even one that starts with a slash, is left to the caller."""
        match line.strip().split(maxsplit=1), self._thread:
            case ["/help"], _:
                self._screen.note(HELP)
            case ["/threads"], _:
                self._screen.line(await list_threads(self._user, self._thread_id))
            case ["/thread", thread_id], _:
                await self._enter(thread_id)
            case ["/thread"], _:
                await self._enter(None)
            case ["/transcript"], thread:
                self._screen.transcript(await thread.transcript(), self._user.id)
            case ["/clear"], thread:
                await thread.clear()
                self._screen.note("The thread is empty now.")
            case ["/rename", title], Thread() as thread:
                await thread.rename(title)
            case ["/rename"], Thread():
                raise InvalidValue("Give the new title: /rename TITLE")
            case ["/delete"], Thread() as thread:
                await thread.delete()
                self._screen.note("The thread is deleted. You are in the main one.")
                await self._enter(None)
            case ["/rename", *_] | ["/delete"], _:
                raise InvalidValue("The main thread cannot be renamed or deleted. /clear empties it.")
            case _:
                return False
        return True

    async def _answer(self, asked: _Asked, line: str) -> None:
        if line.strip() == "/skip":
            if asked.question.conversation_id == self._turn:
                self._turn = None  # It cannot end before the question is answered.
        else:
            if not asked.form.fill(line):
                return
            try:
                await self._user.answer(asked.question.id, asked.form.answer)
            except QuestionClosed as error:
                self._screen.note(str(error))
        self._drop(asked.question)

    def _show(self, event: UserEvent) -> None:
        if event.thread_id != self._thread_id and event.kind != "question":
            return
        own = event.conversation_id == self._turn
        match event.message:
            case Chunk(text=text) if own and not self._questions:
                self._screen.piece(text)
            case Reset() if own:
                self._screen.reset()
            case UserChatResponse(content=content) if own and event.ends_turn:
                self._screen.answer(words_for(content))
            case UserChatResponse(content=content) if content:
                self._screen.line(words_for(content))
            case SystemAlert() as alert:
                self._screen.alert(alert)
            case Question() as question if event.kind == "question":
                self._offer(question)
            case Question() as question:
                if self._questions and self._questions[0].question.id == question.id:
                    self._screen.note("That question is no longer open.")
                self._drop(question)
        if own and event.ends_turn:
            self._turn = None

    def _offer(self, question: Question) -> None:
        # One that was asked as the chat began is both listed and among the events.
        if question.id in self._seen:
            return
        self._seen.add(question.id)
        if question.thread_id != self._thread_id:
            self._screen.note(
                f"A question waits in another thread: /thread {question.thread_id or ''}".strip()
            )
        else:
            self._questions.append(_Asked(question, Form(question.schema)))
            if len(self._questions) == 1:
                self._screen.question(question.text)

    def _drop(self, question: Question) -> None:
        before = self._questions
        self._questions = [asked for asked in before if asked.question.id != question.id]
        if self._questions and self._questions[0] is not before[0]:
            self._screen.question(self._questions[0].question.text)


async def _end(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
