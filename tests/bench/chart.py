"""Draws the comparisons as bars."""

PANELS = [
    ("workflows: ", "rate", "Three-step workflows a second, every write synced (more is better)", "{:,.0f}"),
    ("relay: ", "rate", "Relay: messages a second (more is better)", "{:,.0f}"),
    ("batch relay: ", "rate", "Relay with batch handlers: messages a second (more is better)", "{:,.0f}"),
    ("64 asks: ", "rate", "64 asks in flight: answers a second (more is better)", "{:,.0f}"),
    ("ask: ", "ms", "One ask at a time: median milliseconds (less is better)", "{:.2f}"),
]
LABELS = {
    "floor": "Bare redis-py loop",
    "AutoGen": "AutoGen, in one process",
    "DBOS": "DBOS on PostgreSQL",
    "Temporal": "Temporal dev server",
    "Temporal, local": "The same, local activities",
}


def draw(medians):
    shapes, y = [], 10
    for prefix, figure, title, form in PANELS:
        bars = {
            name.removeprefix(prefix): each[figure]
            for name, each in medians.items()
            if name.startswith(prefix)
        }
        if not bars:
            continue
        y += 20
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name, value in sorted(bars.items(), key=lambda bar: "Guild" not in bar[0]):
            y += 24
            width, colour = 420 * value / max(bars.values()), "#2563eb" if "Guild" in name else "#9ca3af"
            shapes += [
                f'<text x="180" y="{y}" text-anchor="end">{LABELS.get(name, name)}</text>',
                f'<rect x="190" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{196 + width:.1f}" y="{y}">{form.format(value)}</text>',
            ]
        y += 18
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
