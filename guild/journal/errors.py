"""An error with its attributes, causes and members, as JSON. Part of the storage format.

The JSON is a list with a record for each error, the raised one first. Errors refer to each other by
their place in it, so they may form a circle. An error is put together without calling its class, whose
constructor may want other arguments than the error has, or may do anything at all.
"""

import json
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, get_args

from pydantic_core import PydanticCustomError, PydanticKnownError, ValidationError
from pydantic_core.core_schema import ErrorType

from guild.core.codec.losses import Losses
from guild.core.errors import text_of
from guild.core.settings import Settings
from guild.journal.attributes import AttributeWriter, read_attribute
from guild.journal.classes import loaded_class, path_of

Record = dict[str, Any]

_MOST_ERRORS = 1000
# `obj` is whatever lacked the attribute, such as a client or the application's settings.
_SKIPPED = {(AttributeError, "obj"), (BaseExceptionGroup, "message"), (BaseExceptionGroup, "exceptions")}


def record_error(raised: BaseException, settings: Settings) -> tuple[bytes, Losses]:
    """The JSON, and what it leaves out."""
    errors, numbers = [raised], {id(raised): 0}

    def number_of(error: BaseException) -> int | None:
        if id(error) not in numbers and len(errors) < _MOST_ERRORS:
            numbers[id(error)] = len(errors)
            errors.append(error)
        return numbers.get(id(error))

    writer, losses = AttributeWriter(settings, number_of), {}

    def write(error: BaseException, name: str, value: Any) -> Any:
        written = writer.write(value, shown=name == "args")
        if writer.left_out:
            losses[f"{type(error).__name__}.{name}"] = (
                f"holds {writer.left_out[-1]}, which cannot be recorded"
            )
            writer.left_out.clear()
        return written

    records: list[Record] = []
    for error in errors:  # It grows meanwhile.
        bases = [path_of(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
        record: Record = {"classes": bases, "args": write(error, "args", error.args)}
        record["attributes"] = {name: write(error, name, value) for name, value in _attributes(error).items()}
        for name, value in _parts(error).items():
            record[name] = write(error, name, value)
        records.append(record)

    records[0]["exact"] = settings.lossy_values == "refuse"
    if losses and records[0]["exact"]:
        records[0]["note"] = f"A journal cannot keep {', '.join(sorted(losses)[:5])}."
    reader = _Reader(records)
    for record, error, copy in zip(records, errors, reader.read(), strict=True):
        if text_of(copy) != text_of(error):
            record["text"] = text_of(error)[:4000]
    return json.dumps(records, separators=(",", ":")).encode(), losses


def rebuild_error(details: bytes) -> tuple[BaseException, bool]:
    """The error, and whether the first run must get this copy too, as it must under `refuse`."""
    records = json.loads(details)
    return _Reader(records).read()[0], records[0]["exact"]


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The attributes that are not in `__dict__`: slots, and fields of built-in errors such as `errno`."""
    return {
        name: slot
        for base in cls.__mro__
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and (base, name) not in _SKIPPED and name != "__weakref__"
    }


def _attributes(error: BaseException) -> dict[str, Any]:
    found = dict(vars(error))
    for name, slot in _slots(type(error)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(error)
    return found


def _parts(error: BaseException) -> dict[str, Any]:
    parts: dict[str, Any] = {"cause": error.__cause__, "context": error.__context__}
    if isinstance(error, BaseExceptionGroup):
        parts |= {"message": error.message, "members": error.exceptions}
    if isinstance(error, BlockingIOError):
        parts["written"] = getattr(error, "characters_written", None)
    if isinstance(error, ValidationError):
        hidden = "input_type=" not in text_of(error)
        problems = error.errors(include_url=False, include_input=not hidden)
        parts |= {"title": error.title, "problems": problems, "hidden": hidden}
    return parts


class _Reader:
    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self._made: dict[int, BaseException] = {}

    def read(self) -> list[BaseException]:
        errors = [self._error(number) for number in range(len(self._records))]
        for error, record in zip(errors, self._records, strict=True):
            self._fill(error, record)
        return errors

    def _value(self, written: Any) -> Any:
        return read_attribute(written, self._error)

    def _error(self, number: int) -> BaseException:
        if number not in self._made:
            record = self._records[number]
            try:
                self._made[number] = self._make(_class_of(record), record)
            except Exception:
                # Some classes of extension modules cannot be made or derived from.
                builtin = [path for path in record["classes"] if path.startswith("builtins:")]
                others = [path for path in builtin if not path.endswith("Group")]
                cls = _class_of(record | {"classes": [record["classes"][0] + " ", *others]})
                self._made[number] = self._make(cls, {})
        return self._made[number]

    def _make(self, cls: Any, record: Record) -> BaseException:
        if "problems" in record:
            problems = [_problem(problem) for problem in self._value(record["problems"])]
            return ValidationError.from_exception_data(record["title"], problems, hide_input=record["hidden"])
        args: tuple[Any, ...] = ()
        if "members" in record:
            members = [each for each in self._value(record["members"]) if isinstance(each, BaseException)]
            args = (record["message"], members)
        for base in cls.__mro__:
            # Only the built-in base that decides the class's layout in memory agrees to make it.
            if isinstance(new := vars(base).get("__new__"), BuiltinFunctionType):
                with suppress(TypeError):
                    made: BaseException = new(cls, *args)
                    return made
        raise TypeError(f"{cls.__name__} cannot be made without its constructor.")

    def _fill(self, error: BaseException, record: Record) -> None:
        """The setters of `BaseException` are used, since a class may be frozen or have its own."""
        setters, slots = vars(BaseException), _slots(type(error))
        args = self._value(record["args"])
        setters["args"].__set__(error, args if isinstance(args, tuple) else (args,))
        for name in ("cause", "context"):
            if isinstance(other := self._value(record[name]), BaseException):
                setters[f"__{name}__"].__set__(error, other)
        for name, written in record["attributes"].items():
            value = self._value(written)
            if name not in slots:
                vars(error)[name] = value
            # A built-in field that was never set reads as None, but setting it to None changes the text.
            elif value is not None or not hasattr(error, name):
                with suppress(AttributeError, TypeError):
                    slots[name].__set__(error, value)
        if isinstance(error, BlockingIOError) and record.get("written") is not None:
            error.characters_written = record["written"]
        if "note" in record:
            notes = vars(error).get("__notes__")
            vars(error)["__notes__"] = [*(notes if isinstance(notes, list) else ()), record["note"]]


def _class_of(record: Record) -> type:
    """The error's class. If that is not loaded, or would give another text, one that is caught like it."""
    found = [loaded_class(path, BaseException) for path in record["classes"]]
    loaded: list[Any] = [cls for cls in found if cls and issubclass(cls, BaseException)]
    if found[0] and found[0] in loaded and "text" not in record:
        return found[0]
    bases = [
        cls for cls in loaded if not any(other is not cls and issubclass(other, cls) for other in loaded)
    ]
    return _stand_in(record["classes"][0].strip(), tuple(bases), record.get("text"))


@lru_cache(maxsize=256)
def _stand_in(path: str, bases: tuple[type, ...], text: str | None) -> type:
    module, _, qualified = path.partition(":")
    # Its own path differs from the one it stands for, so that it is never found in place of the real one.
    namespace: dict[str, Any] = {"__module__": module, "__qualname__": f"{qualified}(replayed)"}
    if text is not None:
        namespace["__str__"] = lambda self: text
    return type(qualified.rpartition(".")[2], bases, namespace)


def _problem(problem: dict[str, Any]) -> Any:
    """One line of a `ValidationError`, in the form that pydantic makes one from."""
    if problem["type"] in get_args(ErrorType):
        with suppress(TypeError):
            known = PydanticKnownError(problem["type"], problem.get("ctx"))
            if known.message() == problem["msg"] or "ctx" in problem:
                return {"input": None} | problem
    custom = PydanticCustomError(problem["type"], problem["msg"], problem.get("ctx"))
    return {"input": None} | problem | {"type": custom}
