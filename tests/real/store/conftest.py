from tests.support.store import hub, world

__all__ = ["hub", "world"]
