"""Names and quantities, made safe and short for people to read."""

import os
import re
import shlex


def quote(name: str) -> str:
    """Untrusted text as one shell word, with nothing in it that a terminal would obey."""
    if name.isprintable():
        return shlex.quote(name)
    escaped = (
        char
        if char.isprintable() and char not in "\\'"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in name
    )
    return f"$'{''.join(escaped)}'"


def some_names(names: list[str]) -> str:
    return ", ".join(map(quote, names[:3])) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def printable(message: str) -> str:
    """A message that may hold untrusted text, on one harmless line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def gist(message: str) -> str:
    """A library's error on one short line, without the names of TensorFlow's operations."""
    return shorten(" ".join(re.sub(r"\{\{.*?\}\}|\[Op:.*", "", message, flags=re.S).split()), 300)


def amount(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def duration(seconds: float) -> str:
    """As options take it, such as 90s or 10m."""
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length, 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
