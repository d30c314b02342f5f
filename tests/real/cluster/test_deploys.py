"""Deploys at the same moment."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.cluster.launcher import deploy, edits
from serve_app.config.file import parse_apps
from serve_app.errors import DroverError
from tests.support.cluster import model_app


def idle(cluster, name, **args):
    """It starts no replica, and is removed after the test."""
    app = cluster.apps[name] = model_app(name, replicas=(0, 1), **args)
    return app


def declared(cluster):
    return {app["name"]: app for app in deploy.declared(cluster.details())}


def test_a_deploy_that_stalls_undoes_none_that_passed_it(cluster):
    def add_slowly(details, state):
        apps = [*deploy.declared(details), idle(cluster, "slow")]
        if "quick" not in cluster.apps:
            deploy.add(parse_apps("quick", [idle(cluster, "quick")]))
        return {"applications": apps}

    deploy.edit(add_slowly)
    assert declared(cluster).keys() == cluster.apps.keys() >= {"slow", "quick"}


def test_of_many_at_once_each_takes_effect(cluster):
    def count(details, state):
        apps = deploy.declared(details)
        return {
            "applications": apps,
            "target_capacity": (details["target_capacity"] or 100) - 0.125,
        }

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(deploy.edit, [count] * 24))
    try:
        assert cluster.details()["target_capacity"] == 97
    finally:
        deploy.edit(lambda *_: cluster.config() | {"target_capacity": None})


def test_a_failed_apply_takes_back_only_what_is_still_its_own(cluster, monkeypatch):
    def overtaken_and_failing(*_):
        theirs = idle(cluster, "contested", context=256)
        cluster.put(theirs, idle(cluster, "theirs"))
        raise DroverError("it could not start")

    monkeypatch.setattr(edits, "wait_until_serving", overtaken_and_failing)
    file = parse_apps("mine", [idle(cluster, "mine"), idle(cluster, "contested")])
    with pytest.raises(DroverError, match="keeps the config"):
        edits.apply_file(file, (), print)
    assert declared(cluster).keys() == cluster.apps.keys() - {"mine"}
    assert declared(cluster)["contested"]["args"]["context"] == 256
