"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
