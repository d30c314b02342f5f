"""The status page in Chromium."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect
from starlette.routing import Mount, Router

from serve_app.cluster.state.records import EngineProcess
from serve_app.errors import Unavailable
from tests.support.api_clients import user
from tests.support.browser import chromium
from tests.support.cluster_states import cluster_of, replica, showing, traffic, varied, view
from tests.support.fake_script import Raw
from tests.support.local_api import SCRIPT, EngineBackend, FakeBackend, model
from tests.support.waiting import soon

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b> &amp; </p>'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, or on anything that the page's policy had to block."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda m: "Failed to load resource" in m.text or faults.append(m.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def api():
    with showing(FakeBackend(model("chat")), varied()) as api:
        yield api


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn.assistant").last


def report(page, name):
    return page.locator(f'.model[data-name="{name}"]')


def test_it_shows_the_fleet_live_and_wakes_nothing(page, api):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{api.url}/ui")
    states = ["failed", "ready", "asleep", "waiting", "starting", "idle"]
    expect(page.locator(".model .top .state")).to_have_text(states)
    expect(report(page, "large").locator(".reason")).to_have_text("no node has 8 GPU")
    cpu, gpu = "10.0.0.1b1004 threads · cores 0-2,5", "10.0.0.2b100GPU 0,1 · 1 thread"
    rows = [f"r1ready3{cpu}", f"r2ready1{cpu}", gpu]
    expect(report(page, "chat").locator("tbody tr")).to_have_text(rows)
    expect(page.locator(".chart strong")).to_have_text(["5", "3", "0"])
    expect(page.locator("#chat-model")).to_have_value("chat")
    expect(page.locator("#chat option", has_text="embed")).to_have_count(0)

    report(page, "broken").locator(".reason").select_text()
    api.cluster = replace(api.cluster, traffic=traffic("chat", i1=(9, 11, 1100)))
    expect(page.locator("#chart-load strong")).to_have_text("9")
    assert 0 < float(page.locator("#chart-speed strong").inner_text()) <= 100
    assert page.locator("#chart-speed .line.hue-1").bounding_box()["height"] > 20
    assert "unknown model architecture" in page.evaluate("String(getSelection())")
    assert all(
        url.startswith((f"{api.url}/ui", f"{api.url}/status", f"{api.url}/usage")) for url in asked
    )
    assert api.backend.calls == api.backend.woken == []

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light

    # Rates hold while ingress replicas come, go and answer with an older view.
    script = """async (steps) => {
        const seen = new (await import("./ui/history.js")).History();
        return steps.map(([time, tokens]) => {
            const pairs = Object.entries(tokens).map(([id, n]) => [id, {generated_tokens: n}]);
            const models = [{name: "m", totals: Object.fromEntries(pairs)}];
            return seen.add({models}, time).models.get("m").speed;
        });
    }"""
    steps = [{"a": 50, "b": 90}, {"a": 60, "b": 100}, {"a": 80, "c": 7}, {"a": 60, "c": 27}]
    steps = [*enumerate([*steps, {"a": 100}]), (14, {"a": 100})]
    assert page.evaluate(script, [list(step) for step in steps]) == [0, 20, 20, 20, 20, 0]


def test_under_a_prefix_it_asks_for_the_key_and_can_forget_it(page, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "right")
    with showing(FakeBackend(model("chat")), varied()) as api:
        routes = api.app.router.routes
        routes[:] = [Mount("/team/llm", Router(list(routes), redirect_slashes=False))]
        page.goto(f"{api.url}/team/llm/ui/")
        page.get_by_label("API key").fill("“wrong”")
        page.keyboard.press("Enter")
        expect(page.locator("#refusal")).to_have_text("This API key is not valid.")
        expect(page.locator(".model")).to_have_count(0)
        page.get_by_label("API key").fill(" right ")
        page.keyboard.press("Enter")
        expect(page.locator(".model")).to_have_count(6)
        page.reload()
        expect(say(page, "Hello").locator(".text")).to_have_text(SCRIPT)
        assert page.url == f"{api.url}/team/llm/ui"
        page.get_by_role("button", name="Forget key").click()
        expect(page.locator(".model, .turn")).to_have_count(0)
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_names_reasons_and_replies_stay_text(page):
    member = EngineProcess(node=MARKUP, build=MARKUP, gpus=(MARKUP,))
    shown = cluster_of(view(MARKUP, replica(MARKUP, member, state="failed", reason=MARKUP)))
    with showing(FakeBackend(model(MARKUP)), shown) as api:
        api.backend.script.tokens = [("reasoning_content", MARKUP), ("content", MARKUP)]
        page.goto(f"{api.url}/ui")
        say(page, MARKUP)
        for part in (".model h2", ".reason", "code", "#chat option", ".user", ".thought", ".text"):
            expect(page.locator(f"main {part}")).to_have_text(MARKUP)
        expect(page.locator("#usage td").nth(2)).to_have_text(MARKUP)
        expect(page.locator("main img, main b")).to_have_count(0)


def test_a_reply_streams_and_stop_ends_its_generation(page, api):
    script = api.backend.script
    script.plan = [Raw(200, [*script.recite("/v1/chat/completions")[:5], None])]
    api.backend.errors = [None, Unavailable("there is no room")]
    page.goto(f"{api.url}/ui")
    expect(say(page, "One").locator(".text")).to_have_text("ha ha")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".foot")).to_have_text("Stopped.")
    soon(lambda: api.backend.running == 0)

    expect(say(page, "Two").locator(".error")).to_contain_text("there is no room")
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(say(page, "Three").locator(".foot")).to_contain_text("12 tokens")
    said = [message["content"].strip() for message in api.backend.bodies()[-1]["messages"]]
    assert said == ["One", "ha ha", "Three"]


def test_it_says_when_the_service_is_gone_and_recovers(page, api):
    page.goto(f"{api.url}/ui")
    expect(page.locator("#link")).to_have_text("live")
    page.context.set_offline(True)
    expect(page.locator("#trouble")).to_contain_text("offline, or can't be reached")
    expect(page.locator("#trouble")).to_contain_text("This is how it was at")
    expect(page.locator("#link")).to_have_text("offline")
    expect(say(page, "Hello").locator(".error")).to_contain_text("offline")
    expect(page.locator(".model")).to_have_count(6)
    api.cluster = cluster_of()
    page.context.set_offline(False)
    expect(page.locator("#models")).to_have_text("There are no models to show.")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_disabled()


@pytest.mark.parametrize(
    ("status", "state"), [(404, "draining"), (500, "draining"), (503, "draining"), (502, "offline")]
)
def test_a_proxys_own_error_is_put_in_words(page, api, status, state):
    page.goto(f"{api.url}/ui")
    expect(page.locator("#link")).to_have_text("live")
    page.route("**/*", lambda route: route.fulfill(status=status, body="Path not found."))
    expect(page.locator("#link")).to_have_text(state)
    expect(say(page, "Hello").locator(".error")).to_contain_text(state)
    assert str(status) not in page.locator("#trouble").inner_text().partition(" at ")[0]
    page.unroute("**/*")
    expect(page.locator("#link")).to_have_text("live")


def test_it_says_how_old_its_data_is_and_what_needs_mending(page, api):
    api.status = {"age_s": 42, "problems": ("The database can't be written: full",)}
    page.goto(f"{api.url}/ui")
    expect(page.locator("#link")).to_have_text("42 s old")
    expect(page.locator("#trouble p")).to_contain_text(["controller does not answer", "full"])
    api.status = {"age_s": 300}
    api.cluster = cluster_of(view("new"))
    expect(page.locator("#link")).to_have_text("5 min old")
    api.status = {"age_s": 2}
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_double_click_sends_once_and_goes_on(page, api):
    api.backend.script.hold = True
    page.goto(f"{api.url}/ui")
    page.get_by_label("Message").fill("Hello")
    box = page.get_by_role("button", name="Send").bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.dblclick(*middle)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.mouse.click(*middle)  # A slow one, or a second tap.
    api.backend.script.hold = False
    expect(page.locator(".foot")).to_contain_text("12 tokens")
    assert len(api.backend.calls) == 1


def test_only_chat_models_are_offered(page, api):
    tasks = {"a": "embed", "b": "rerank", "c": None, "d": "generate"}
    api.cluster = cluster_of(*(view(name, task=task) for name, task in tasks.items()))
    page.goto(f"{api.url}/ui")
    expect(page.locator("#chat-model > option")).to_have_text(["d"])
    expect(page.locator("#chat-model optgroup option")).to_have_text(["c"])
    expect(page.locator("#chat-model")).to_have_value("d")


def test_a_key_sees_its_own_usage_and_an_admin_sees_all(page, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("keys: [{name: ann, key: a}, {name: boss, key: b, admin: true}]")
    settings = {"api_keys_file": str(keys), "state_dir": str(tmp_path), "key": "b"}
    with showing(FakeBackend(model("chat")), varied(), **settings) as api:
        api.record(api.post("/v1/completions", model="chat", prompt="Hi"))
        page.goto(f"{api.url}/ui")
        for key, names in (("a", ["ann"]), ("b", ["ann", "boss"])):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            if key == "a":
                expect(page.locator("#usage-rows")).to_contain_text("No tokens have been used")
                say(page, "Hello")
            expect(page.locator('#usage [data-label="Key"]')).to_have_text(names)
            cells = page.locator("#usage tbody tr").first.locator("td")
            assert cells.all_inner_texts()[2:] == ["chat", "1", "11", "4", "12"]
            page.get_by_role("button", name="Forget key").click()
            expect(page.locator("#usage td")).to_have_count(0)


def test_the_keyboard_alone_reaches_everything_and_never_loses_its_place(page, monkeypatch):
    def focused():
        return page.evaluate("document.activeElement.id")

    def press(key):
        page.keyboard.press(key)
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        return focused()

    monkeypatch.setenv("DROVER_API_KEYS", "right")
    with showing(FakeBackend(model("chat")), varied()) as api:
        api.backend.script.hold = True
        page.goto(f"{api.url}/ui")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("right\n")
        expect(page.locator("main")).to_be_focused()
        assert [press("Tab") for _ in range(4)] == ["chat-model", "clear", "turns", "message"]
        page.keyboard.type("Hello")
        assert [press("Tab"), press("Enter"), press("Shift+Tab")] == ["send", "send", "stop"]
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_be_focused()
        api.cluster = replace(api.cluster, traffic=traffic("chat", i1=(9, 11, 1100)))
        expect(page.locator("#chart-load strong")).to_have_text("9")
        assert [press("Tab") for _ in range(3)] == ["send", "usage-days", "usage-rows"]
        api.backend.script.hold = False


@pytest.mark.parametrize("width", [320, 390, 800])
def test_at_a_phones_width_nothing_overflows_or_is_too_small_to_tap(page, width):
    name = "a-model-with-a-very-long-name-that-has-no-space-in-it-Q4_K_M"
    shown = cluster_of(*varied().models.values(), view(name, replica("r9"), task="generate"))
    with showing(FakeBackend(model(name)), shown) as api:
        page.set_viewport_size({"width": width, "height": 640})
        page.goto(f"{api.url}/ui")
        page.locator("#chat-model").select_option(name)
        expect(say(page, "x" * 200).locator(".foot")).to_contain_text("12 tokens")
        expect(page.locator("#usage td")).to_have_count(7)
        outside = """[...document.querySelectorAll(".card *")].filter((node) => {
            const [own, card] = [node, node.closest(".card")].map((n) => n.getBoundingClientRect());
            return own.width && (own.left < card.left || own.right > card.right);
        }).map((node) => node.outerHTML.slice(0, 80))"""
        assert page.evaluate(outside) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        controls = page.locator("button:visible, select:visible, textarea:visible").all()
        assert min(each.bounding_box()["height"] for each in controls) >= (
            44 if width < 720 else 24
        )


def test_the_chat_box_talks_to_the_real_engine(page, engine, chat_gguf):
    backend, question = EngineBackend(engine), "What is the capital of France?"
    try:
        backend.add("chat", chat_gguf, default_max_tokens=12, engine_args=["--temp", "0"])
        with showing(backend, varied(), model="chat") as api:
            page.goto(f"{api.url}/ui")
            reply = say(page, question)
            expect(reply.locator(".foot")).to_contain_text("tokens in")
            direct = api.whole("/v1/chat/completions", messages=user(question))
            assert reply.locator(".text").text_content() == direct.choices[0].message.content
            expect(reply).to_contain_text("Paris")
    finally:
        backend.close()
