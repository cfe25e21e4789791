"""Tables that read well both in a terminal and as Markdown."""

from collections.abc import Sequence


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row heads it. The columns between the first and the last hold numbers."""
    first, *numbers, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in numbers), "-" * last]
    lines = [
        [row[0].ljust(first), *map(str.rjust, row[1:-1], numbers), row[-1].ljust(last)]
        for row in [rows[0], rule, *rows[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
