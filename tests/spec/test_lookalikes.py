"""A character that only looks like syntax, or cannot be seen, is named in the problem that it causes."""

import pytest

NO_BREAK = "a no-break space (U+00A0), which does not count as a space."
ZERO_WIDTH = "a zero width space (U+200B), which is invisible. Remove it."
COLON = "a fullwidth colon (U+FF1A), which does not count as ':'."
QUOTE = "a left double quotation mark (U+201C), which does not count as '\"'."


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("g.yaml", "id: g\nname\xa0: Shop", f"The key has {NO_BREAK}"),
        ("g.yaml", "id: g\nname:\xa0Shop\n\n# Later\nrevision: 1", f"Line 2 has {NO_BREAK}"),
        ("g.yaml", "id:\xa0g", f"It has {NO_BREAK}"),
        ("g.yaml", "id: g\nagents:\n  - id:\xa0a", f"The value has {NO_BREAK}"),
        ("g.yaml", "id: g\nsettings:\n\xa0\xa0lease: 5", f"The key has {NO_BREAK}"),
        ("g.yaml", "id: g\nname:\u3000Shop\nrevision: 1", "Line 2 has an ideographic space (U+3000)"),
        ("g.yaml", "id: g\n\u200bname: Shop", f"The key has {ZERO_WIDTH}"),
        ("g.yaml", "id: g\u200b", f"The value has {ZERO_WIDTH}"),
        ("g.yaml", "id\uff1ag\nname: Shop", f"Line 1 has {COLON}"),
        ("g.yaml", "name: \u201cShop\u201d\nid\uff1ag\n\nrevision: 1", f"Line 2 has {COLON}"),
        ("g.yaml", "id: \u201cg\u201d", f"The value has {QUOTE}"),
        ("g.yaml", "id: g\nagents:\n  \u2013 id: a", "The key has an en dash (U+2013)"),
        ("g.json", '{\n\u201cid\u201d: "g"}', f"Line 2 has {QUOTE}"),
        ("g.json", '{"id"\uff1a"g"}', f"Line 1 has {COLON}"),
        ("g.json", '{"id": "g", "name\u200b": "Shop"}', f"The key has {ZERO_WIDTH}"),
        ("g.toml", "id = \u201cg\u201d", f"Line 1 has {QUOTE}"),
        ("g.toml", 'id\u200b = "g"', f"Line 1 has {ZERO_WIDTH}"),
    ],
)
def test_it_is_named(problems, name, content, named):
    assert named in "\n".join(problems(content, name))


def test_prose_may_have_them(load, problems):
    prose = "\u201cCaf\xe9\u201d\xa0\u2013 \u200b\uff1a"
    assert load(f"id: g\nname: {prose}").name == prose
    assert "U+" not in problems("name: \u201cShop\u201d\nid: g\nrevision: 1\n  lease: [")[0]


def test_nothing_is_told_about_a_variable(problems, monkeypatch):
    monkeypatch.setenv("SECRET", "a\xa0b")
    assert "U+" not in problems("id: ${SECRET}")[0]
