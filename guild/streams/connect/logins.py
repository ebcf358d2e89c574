"""A login to Redis. Its source is read for every new connection, so credentials can rotate."""

import asyncio
import pkgutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from guild.core.errors import BrokerError, InvalidValue, describe
from guild.streams.connect.refusals import Rejection

_PROVIDER_TIMEOUT = 30.0


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)
    password_file: str = ""
    provider: str = ""
    """The import path of a redis-py `CredentialProvider`, or of a class or function that makes one."""
    remedy: str = "Check the URL, as in redis://user:password@host."

    @property
    def rotates(self) -> bool:
        return bool(self.password_file or self.provider)

    async def credentials(self) -> tuple[str, ...]:
        """The arguments of AUTH as they are now. There are none if no login is needed."""
        if self.provider:
            return await self._ask_provider()
        password = self._read_file() if self.password_file else self.password
        return (self.username, password) if self.username else (password,) if password else ()

    def _read_file(self) -> str:
        try:
            return Path(self.password_file).read_text(encoding="utf-8").rstrip("\r\n")
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise Rejection(
                f"needs the password in {self.password_file!r}, which cannot be read: {reason}. "
                "Check the path and the file's mode.",
                error=BrokerError,
            ) from None

    async def _ask_provider(self) -> tuple[str, ...]:
        provider = self._provider
        try:
            async with asyncio.timeout(_PROVIDER_TIMEOUT):
                # The blocking method comes first, since the callers are on several event loops.
                try:
                    return tuple(await asyncio.to_thread(provider.get_credentials))
                except NotImplementedError:
                    return tuple(await provider.get_credentials_async())
        except Exception as error:
            raise Rejection(
                f"needs a login, but {self.provider} gave none: {describe(error)}. Check that provider.",
                error=BrokerError,
            ) from None

    @cached_property
    def _provider(self) -> Any:
        try:
            found = pkgutil.resolve_name(self.provider)
            provider = found() if callable(found) else found
            provider.get_credentials  # noqa: B018
        except Exception as error:
            raise InvalidValue(
                f"The Redis URL's credential_provider cannot be used: {describe(error)}. "
                "Name a redis-py CredentialProvider, as in package.module:provider."
            ) from None
        return provider
