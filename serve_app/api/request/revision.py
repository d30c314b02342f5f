"""Keeps the calls that make up one reply on the same weights and template."""

from dataclasses import dataclass

from serve_app.errors import ModelChanged


@dataclass(slots=True)
class RevisionPin:
    revision: str = ""
    """That of the first engine to answer. Until then any will do."""

    def check(self, revision: str) -> None:
        """Calls that set out together, before any had an answer, may reach different ones."""
        self.revision = self.revision or revision
        if revision != self.revision:
            raise ModelChanged("An update changed the model under this request. Send it again.")
