"""The table of settings comes from the model. To rewrite it: `python -m tests.docs.test_settings_page`."""

from pathlib import Path

from guild import Settings
from guild.core import settings

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
START = "## Workers\n"
GROUPS = {
    "Workers": settings._Workers,
    "Failures": settings._Failures,
    "Limits": settings._Limits,
    "Retention": settings._Retention,
}


def written(name, value):
    if name.endswith("_bytes"):
        return f"{value // settings.MIB} MiB"
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, int):
        return f"{value:,}"
    units = (("d", 86400_000), ("m", 60_000), ("s", 1000), ("ms", 1))
    return next(f"{value * 1000 / size:g}{unit}" for unit, size in units if value * 1000 % size == 0)


def tables():
    sections = []
    for title, group in GROUPS.items():
        fields = {name: Settings.model_fields[name] for name in group.model_fields}
        rows = [
            f"| `{name}` | {written(name, each.default)} | {each.description} |"
            for name, each in fields.items()
        ]
        sections.append(
            "\n".join([f"## {title}\n", "| Setting | Default | Meaning |", "|---|---|---|", *rows, ""])
        )
    return "\n".join(sections)


def test_the_page_lists_every_setting_as_it_is():
    page = PAGE.read_text(encoding="utf-8")
    assert page[page.index(START) :] == tables()
    assert all(f"| `{name}` |" in page for name in Settings.model_fields)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(START)[0] + tables(), encoding="utf-8")
