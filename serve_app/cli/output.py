"""What the commands print. Results go to standard output, and all else to standard error."""

from rich.console import Console

# Messages hold users' text, which must never be read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text, style="yellow" if text.startswith("warning: ") else None)


def warn(text: str) -> None:
    say(f"warning: {text}")


def printable(text: str) -> str:
    """An engine's log, or a name, may hold escape sequences, which must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
