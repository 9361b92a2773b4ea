"""Escape users' text, so that it stays text wherever it is shown."""


def escape_csv_cell(text: str) -> str:
    """Keep a CSV cell from being run as a formula. Numbers such as -1 stay as they are."""
    if not text.lstrip().startswith(("=", "+", "-", "@")):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text
