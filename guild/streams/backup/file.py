"""The backup file: a gzip stream of arrays in Redis's protocol, which holds any bytes.

The first array names the file's version, the storage format and the guild. Records follow, those of each
shard behind an array with its number. The last array has the time at which the backup was taken. gzip's
checksum covers them all.
"""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import BinaryIO

import hiredis

from guild.core.envelope import FORMAT
from guild.core.errors import GuildError, InvalidValue
from guild.core.ids import check_name
from guild.streams.backup.records import COMMANDS, Placed, Record
from guild.streams.wire import pack

VERSION = 1
_MAGIC, _SHARD, _END = b"guild-backup", b"shard", b"end"


class BackupWriter:
    def __init__(self, stream: gzip.GzipFile, guild_id: str) -> None:
        self._stream = stream
        self.write([[_MAGIC, b"%d" % VERSION, b"%d" % FORMAT, guild_id.encode()]])

    def write(self, records: list[Record]) -> None:
        self._stream.write(pack([tuple(record) for record in records]))

    def begin_shard(self, shard: int) -> None:
        self.write([[_SHARD, b"%d" % shard]])

    def finish(self, taken_ms: int) -> None:
        self.write([[_END, b"%d" % taken_ms]])


@contextmanager
def create_backup(path: Path, guild_id: str) -> Iterator[BackupWriter]:
    """Write a file that only its owner may read. It takes `path`'s place only if the block succeeds."""
    try:
        if path.exists() and not _is_replaceable(path):
            raise InvalidValue(f"{path} exists and is no backup, so it was left alone. Choose another name.")
        with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
            try:
                # The guild is paused meanwhile, so speed counts for more than size.
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as stream:
                    yield BackupWriter(stream, guild_id)
                file.flush()
                os.fsync(file.fileno())
                Path(file.name).replace(path)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except GuildError:
        raise
    except OSError as error:
        raise GuildError(f"Cannot write {path}: {error.strerror}. No backup was made.") from None


class BackupReader:
    """A backup that has been read to its end once, and found whole."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.shards = 1
        arrays = _arrays(file)
        match next(arrays, None):
            case [magic, bytes(version), bytes(stored_format), bytes(guild_id), *_] if magic == _MAGIC:
                if int(version) > VERSION or int(stored_format) > FORMAT:
                    raise InvalidValue(f"{file.name} was written by a newer release. Upgrade Guild.")
                self.guild_id = check_name(guild_id.decode(), "guild id")
            case _:
                raise ValueError("it does not begin like one")
        for array in arrays:
            match array:
                case [bytes(kind), bytes(), *_] if kind in COMMANDS:
                    pass
                case [kind, bytes(shard)] if kind == _SHARD:
                    self.shards = int(shard) + 1
                case [kind, bytes(taken_ms)] if kind == _END and next(arrays, None) is None:
                    self.taken_ms = int(taken_ms)
                    return
                case _:
                    raise ValueError("it holds an unknown record")
        raise ValueError("its end is missing")

    def records(self) -> Iterator[Placed]:
        shard = 0
        for array in _arrays(self._file):
            if array[0] == _SHARD:
                shard = int(array[1])
            elif array[0] in COMMANDS:
                yield shard, array


@contextmanager
def open_backup(path: Path) -> Iterator[BackupReader]:
    """Check a backup, and keep it open so that a newer one under its name cannot take its place."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidValue(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        try:
            reader = BackupReader(file)
        except InvalidValue:
            raise
        except _UNREADABLE as error:
            raise InvalidValue(
                f"{path} is not a whole backup ({error}), so nothing was written. "
                "Give a file that `guild backup` wrote, or copy it again."
            ) from None
        yield reader


_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, hiredis.ProtocolError)


def _arrays(file: BinaryIO) -> Iterator[Record]:
    file.seek(0)
    parser = hiredis.Reader()
    with gzip.GzipFile(fileobj=file, mode="rb") as stream:
        while data := stream.read(65536):
            parser.feed(data)
            while (array := parser.gets()) is not False:
                yield array


def _is_replaceable(path: Path) -> bool:
    """Whether it is an empty file or an earlier backup."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        try:
            return not path.stat().st_size or _MAGIC in gzip.GzipFile(fileobj=file).read(32)
        except _UNREADABLE:
            return False
