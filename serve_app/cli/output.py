"""What the commands print. Results go to standard output, and all else to standard error."""

from rich.console import Console

# Messages hold users' text, which must never be read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(text)


def warn(text: str) -> None:
    console.print(f"warning: {text}", style="yellow")
