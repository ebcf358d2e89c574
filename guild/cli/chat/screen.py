"""Shows a user what their guild says."""

import sys

from guild.cli import output
from guild.core.users import (
    AlertLevel,
    ContentPart,
    FilePart,
    ImagePart,
    Question,
    SystemAlert,
    Transcript,
    UserChatRequest,
    UserChatResponse,
    UserMessage,
)

_ALERT_STYLES = {AlertLevel.INFO: "cyan", AlertLevel.WARNING: "yellow", AlertLevel.ERROR: "red"}


def words_for(content: str | list[ContentPart]) -> str:
    """Return the text of some content, with one line for each image and file."""
    return content if isinstance(content, str) else "\n".join(map(_words_for_part, content))


def _words_for_part(part: ContentPart) -> str:
    if not isinstance(part, ImagePart | FilePart):
        return part.text
    label = part.alt if isinstance(part, ImagePart) else part.name
    address = "" if part.url.startswith("data:") else part.url
    return f"[{' '.join(filter(None, [part.type, label, address]))}]"


class Screen:
    def __init__(self) -> None:
        self._streamed = ""
        """What stands of the answer so far, unless something else has been shown since."""

    def piece(self, text: str) -> None:
        self._streamed += text
        sys.stdout.write(output.safe(text))
        sys.stdout.flush()

    def reset(self) -> None:
        if self._streamed:
            self.note("(starting again)")

    def answer(self, text: str) -> None:
        """Show an answer, leaving out the part that has already been streamed."""
        if self._streamed and text.startswith(self._streamed.rstrip()):
            self.piece(text[len(self._streamed) :])
            self._end_pieces()
        elif text:
            self.line(text)

    def transcript(self, transcript: Transcript, user_id: str, most: int | None = None) -> None:
        """Show a thread, or only its last entries. Open questions are left out."""
        entries = transcript[-most:] if most else transcript
        if earlier := len(transcript) - len(entries):
            self.note(f"({earlier} earlier: /transcript shows all)")
        for entry in entries:
            match entry.message:
                case UserMessage(content=content) | UserChatRequest(content=content):
                    self.line(f"{user_id}> {words_for(content or '')}", "bold")
                case UserChatResponse(content=content):
                    self.answer(words_for(content))
                case SystemAlert() as alert:
                    self.alert(alert)
                case Question() as question if entry.kind != "question":
                    self.question(question.text)
                    self.line(f"answer> {entry.text}" if question.answered else "(not answered)", "bold")
                case _ if entry.kind == "stopped":
                    self.line(entry.text)
        for draft in transcript.drafts.values():
            self.line(draft)
            self.note("(still being answered)")

    def alert(self, alert: SystemAlert) -> None:
        self.line(f"! {alert.title}: {alert.content}", _ALERT_STYLES[alert.level])

    def question(self, text: str) -> None:
        self.line(f"? {text}", "bold magenta")

    def note(self, text: str) -> None:
        self.line(text, "dim")

    def line(self, text: str, style: str = "") -> None:
        self._end_pieces()
        output.console().print(output.styled(text, style), soft_wrap=True)

    def _end_pieces(self) -> None:
        if self._streamed and not self._streamed.endswith("\n"):
            print(flush=True)
        self._streamed = ""
