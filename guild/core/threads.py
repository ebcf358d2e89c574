"""The keys of a user's threads. Part of the storage format.

The main thread's key is the user's id. Any other's is `<user>#<thread>#<check>`. A user's id may be any text,
so it is the check that tells the two apart, and an id that passes it is refused.
"""

from functools import lru_cache
from urllib.parse import unquote

from guild.core.errors import InvalidValue, LimitExceeded
from guild.core.ids import DEFAULT_KEY, check_text, derive_id

_LONGEST_ID = 200


def check_user_id(user_id: str) -> str:
    if check_text(user_id, "user id") == DEFAULT_KEY:
        raise InvalidValue("'default' is not a valid user id, because it stands for the current user.")
    if "#" in user_id and split_key(user_id)[1]:
        raise InvalidValue(f"{user_id!r} is the key of a thread, and not a user id. Use user.thread(id).")
    return user_id


def check_thread_id(thread_id: str) -> str:
    if len(check_text(thread_id, "thread id")) > _LONGEST_ID:
        raise LimitExceeded("max_key_length", f"A thread id may have at most {_LONGEST_ID} characters.")
    return thread_id


def thread_key(user: str, thread: str | None) -> str:
    """The key of the instances that belong to one thread of a user."""
    return _join(user, thread) if thread else user


def split_key(key: str) -> tuple[str, str | None]:
    """The user and the thread of a thread's key. Any other key comes back whole, with None."""
    if "#" in key and key.count("#") > 1:
        user, thread, _ = key.rsplit("#", 2)
        if thread and _join(user, thread := unquote(thread)) == key:
            return user, thread
    return key, None


@lru_cache(maxsize=4096)
def _join(user: str, thread: str) -> str:
    both = f"{user}#{thread.replace('%', '%25').replace('#', '%23')}"
    return f"{both}#{derive_id(both)[:8]}"
