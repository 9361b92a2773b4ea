"""Putting values and users' text in front of people."""


def spreadsheet_text(text: str) -> str:
    """Keep a CSV cell from being run as a formula. Numbers such as -1 stay as they are."""
    if not text.lstrip().startswith(("=", "+", "-", "@")):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text


def size(count: float) -> str:
    """A number of bytes, in decimal units."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"
