"""Names and lists a user's threads for the command line."""

from guild.client.users import Thread, User

HELP = """\
/threads        List your threads
/thread [ID]    Go to a thread, or with no id to the main one. A new id starts one
/transcript     Show all of this thread
/rename TITLE   Give this thread a title
/clear          Empty this thread
/delete         Delete this thread
/skip           Put a question aside
/quit           Leave"""


def thread_of(user: User, thread_id: str | None) -> Thread | User:
    """The user stands for their main thread."""
    return user if thread_id is None else user.thread(thread_id)


async def list_threads(user: User, current: str | None) -> str:
    """A line for each thread, with the current one marked."""
    titles: dict[str | None, str] = {None: ""}
    titles |= {thread.id: " ".join(thread.title.split()) for thread in await user.threads()}
    titles.setdefault(current, "")
    width = max(len(thread_id or "(main)") for thread_id in titles)
    return "\n".join(
        f"{'*' if thread_id == current else ' '} {thread_id or '(main)':{width}}  {title}".rstrip()
        for thread_id, title in titles.items()
    )
