"""Makes text fit for a message."""


def valid_text(text: str, limit: int = 2000) -> str:
    """Short enough for a status, and without the lone surrogates that protobuf refuses."""
    return text[:limit].encode(errors="backslashreplace").decode()


def shortened(text: str, limit: int) -> str:
    """Valid text of about `limit` characters at most, which ends in an ellipsis if it was cut."""
    return valid_text(text, limit) if len(text) <= limit else valid_text(text, limit - 1) + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' if count != 1 else ''}"


def tame(text: str) -> str:
    """With control characters, line breaks and changes of direction spelt out."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def tame_lines(text: str) -> str:
    """Later lines are indented, so that none can pass for a message of its own."""
    return "\n  ".join(map(tame, text.split("\n")))
