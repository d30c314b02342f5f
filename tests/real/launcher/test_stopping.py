"""The status page while a real server stops, behind HAProxy as with `drover serve`."""

import http.client
from contextlib import closing, suppress

import httpx
from playwright.sync_api import expect

from tests.support.api_clients import CHAT
from tests.support.browser import chromium
from tests.support.cluster import Cluster, ingress_app
from tests.support.waiting import until

RECORD = """() => {
    const link = document.querySelector("#link");
    window.shown = [link.textContent];
    const add = () => shown.at(-1) === link.textContent || shown.push(link.textContent);
    new MutationObserver(add).observe(link, {childList: true, characterData: true, subtree: true});
}"""


def serves_the_page(cluster):
    with suppress(httpx.TransportError):
        return cluster.clients().http.get("/ui").status_code == 200


def test_the_page_says_draining_and_only_then_offline(tmp_path):
    with chromium() as browser:
        page = browser.new_page()
        link = expect(page.locator("#link"))
        with (
            Cluster(tmp_path, haproxy=True, num_cpus=1) as cluster,
            closing(http.client.HTTPConnection("127.0.0.1", cluster.port)) as unfinished,
        ):
            cluster.start(ingress_app())
            until(lambda: serves_the_page(cluster), 90)
            # The ingress drains for as long as this body is missing.
            headers = {"authorization": f"Bearer {cluster.key}", "content-length": "100"}
            unfinished.request("POST", CHAT, b"{", headers)
            page.goto(f"{cluster.url}/ui")
            page.get_by_label("API key").fill(cluster.key)
            page.keyboard.press("Enter")
            link.to_have_text("live", timeout=60_000)
            page.evaluate(RECORD)
            cluster.drop("ingress")
            link.to_have_text("draining", timeout=60_000)
        link.to_have_text("offline", timeout=60_000)
        # A busy machine may add the data's age.
        shown = [each for each in page.evaluate("shown") if not each.endswith(" old")]
        assert [each for each in shown if each != "live"] == ["draining", "offline"]
