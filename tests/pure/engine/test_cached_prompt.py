from serve_app.engine.prompt_cache.cached_prompt import CachedPrompt, best_slot


def test_slot_choice():
    talk = CachedPrompt({"system": 10, "hello": 500}, 600, last_used=2)
    older = CachedPrompt({"other": 300}, 300, last_used=1)
    assert best_slot({0: older, 1: talk}, {"system": 0, "hello": 0, "more": 1}) == 1
    # A few shared tokens are no reason to overwrite a conversation.
    assert best_slot({0: talk, 1: older, 2: CachedPrompt()}, {"system": 0, "new": 1}) == 2
    assert best_slot({0: talk, 1: older}, {"system": 0, "new": 1}) == 1
    popular = CachedPrompt({"system": 900, "hello": 920}, 950, last_used=3)
    assert best_slot({0: CachedPrompt(), 1: popular}, {"system": 0, "new": 1}) == 1
