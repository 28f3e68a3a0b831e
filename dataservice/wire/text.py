"""Makes text fit for a message."""


def valid_text(text: str, limit: int = 2000) -> str:
    """Short enough for a status, and without the lone surrogates that protobuf refuses."""
    return text[:limit].encode(errors="backslashreplace").decode()
