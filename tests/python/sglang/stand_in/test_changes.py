"""Staged updates, and servers that restart, come and go, against the stand-in."""

import pytest
from jobs import LOADER, Job, engine
from rollouts import await_that
from stand_in_model import checkpoint

import weightcast as wc

WITH_LOADER = {"custom_weight_loader": [LOADER]}


def fitness(job):
    return [it.is_fit for it in job.attachment.status()]


@pytest.mark.parametrize(
    ("dialect", "pause", "stopping"),
    [
        ("session", "keep", ["pause_generation"]),
        ("session", "wait", ["hold_new_requests", "flush_cache", "pause_generation"]),
        (
            "session",
            "abort",
            ["hold_new_requests", "abort_request", "flush_cache", "pause_generation"],
        ),
        ("bare", "abort", ["pause_generation"]),
    ],
)
def test_a_staged_pause_holds_one_call_of_the_loader(serve, dialect, pause, stopping):
    server = serve(dialect, tp=2, **WITH_LOADER)
    with Job([engine(server)], mode="staged", pause=pause) as job:
        server.log.clear()
        job.update(1)
        assert server.log[server.log.index(stopping[0]) :] == [
            *stopping,
            *("flush_cache", "update_weight_version", "update_weights_from_tensor"),
            *("model_info", "update_weight_version", "continue_generation"),
        ]
    assert (server.holds(1), server.version, server.has_cache) == (True, "1", False)


def test_an_abort_reaches_samples_that_follow_their_prompt(serve):
    server = serve(**WITH_LOADER)
    late = [4, 4]  # before the first flush, and between the drain and the label

    def send_samples():
        if late and server.is_paused and server.log.count("flush_cache") != 2:
            setattr(server, "running" if len(late) == 2 else "waiting", late.pop())

    with Job([engine(server)], timeout=4) as job:
        server.before["flush_cache"] = send_samples
        job.update(1)
    assert (server.aborted, server.running) == (8, 0)


def test_a_later_trainer_waits_for_the_requests_of_an_older_release(serve):
    server = serve("bare", tp=2, **WITH_LOADER)
    Job([engine(server)]).attachment.close()
    server.running = 3
    with Job([engine(server)], pause="abort") as job:
        assert server.awaited == 3
        job.update(1)
    assert server.holds(1)


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_without_the_hooks_route_the_workers_are_inspected_in_the_pause(serve, mode):
    server = serve(enable_memory_saver=True, **WITH_LOADER)
    with Job([wc.SGLang(server.as_callable(lacks=["/set_internal_state"]))], mode=mode) as job:
        server.running = 3
        job.update(1)
        assert (server.holds(1), server.aborted, server.awaited) == (True, 3, 0)
        server.release_and_resume("weights")
        with pytest.raises(wc.Error, match="send a full update"):
            job.update(2, ["model.norm.weight"])
    assert (server.is_paused, server.version) == (True, "incomplete")


def test_a_restarted_server_is_not_paused_until_it_has_warmed_up(serve):
    steady, mortal = serve(**WITH_LOADER), serve(**WITH_LOADER)
    with Job([engine(steady), engine(mortal)], min_engines=1) as job:
        job.update(1)
        mortal.is_warming_up = True
        mortal.restart()
        mortal.disconnect_former_workers()
        await_that(lambda: "warming" in (job.attachment.status()[1].reason or ""), "it was asked")
        assert not mortal.is_paused
        mortal.is_warming_up = False
        await_that(lambda: "catch_up" in job.attachment.status()[1].reason, "it had joined")
        assert (mortal.is_paused, mortal.version) == (True, "incomplete")


def test_a_restart_that_closes_no_connection_is_not_believed_for_its_label(serve):
    server = serve(**WITH_LOADER)
    with Job([engine(server)], mode="staged") as job:
        job.update(1)
        server.restart(weight_version="1")
        assert fitness(job) == [False]


def test_a_server_that_restarts_without_the_loader_stays_absent_until_it_has_it(serve):
    steady, mortal = serve(**WITH_LOADER), serve(**WITH_LOADER)
    with Job([engine(steady), engine(mortal)], min_engines=1) as job:
        job.update(1)
        mortal.restart(custom_weight_loader=[])
        mortal.disconnect_former_workers()
        await_that(lambda: LOADER in (job.attachment.status()[1].reason or ""), "it was asked")
        assert [it.engine for it in job.update(2).dropped] == [1]
        mortal.restart(**WITH_LOADER)
        await_that(lambda: "catch_up" in job.attachment.status()[1].reason, "it had joined")
        assert job.update(3).joined == [1]


@pytest.mark.parametrize("settings", [{}, WITH_LOADER], ids=["gateway", "loader"])
def test_a_server_that_restarts_before_its_label_does_not_get_it(serve, settings):
    server = serve(**settings)
    with Job([client := engine(server)]) as job:
        client.finish = server.restart
        with pytest.raises(wc.Error, match="has restarted"):
            job.update(1)
    assert client.version() is None


@pytest.mark.parametrize("settings", [{}, WITH_LOADER], ids=["gateway", "loader"])
def test_one_server_under_two_urls_is_named(serve, settings):
    server = serve(**settings)
    urls = [server.url, server.url.replace("127.0.0.1", "localhost")]
    for targets in ([urls], urls):
        with pytest.raises(wc.Error, match=f"(?s)(?=.*{urls[0]})(?=.*{urls[1]})"):
            Job([wc.SGLang(it, admin_key="secret") for it in targets])
    assert "pause_generation" not in server.log


def test_a_list_has_a_version_only_while_all_of_it_holds_that_one(serve):
    one, other = serve(), serve()
    unattached = engine(one, other)
    assert unattached.version() is None
    with Job([engine(one, other)]) as job:
        job.update(1)
        assert (unattached.version(), fitness(job)) == (1, [True])
        other.version = "2"
        assert (unattached.version(), fitness(job)) == (None, [False])
        other.restart(weight_version="1")
        assert fitness(job) == [False]
        job.update(2)
        assert (other.holds(2), fitness(job)) == (True, [True])


def test_min_engines_drops_a_list_as_one_engine_and_add_takes_it_back(serve):
    steady, beside, mortal = serve(**WITH_LOADER), serve(), serve()
    with Job([engine(steady), listed := engine(beside, mortal)], min_engines=1) as job:
        job.update(1)
        mortal.is_dead = True
        (dropped,) = job.update(2).dropped
        assert mortal.url in dropped.reason
        await_that(lambda: not beside.workers[0].groups, "the list was detached")
        assert (beside.is_paused, beside.version, fitness(job)) == (
            True,
            "incomplete",
            [True, False],
        )

        mortal.restart()
        job.attachment.add(listed)
        job.attachment.catch_up()
        assert fitness(job) == [True, True]
    assert all(it.holds(2) and not it.is_paused for it in (steady, beside, mortal))
    assert steady.log.count("pause_generation") == 2


def test_the_gateway_refuses_to_stage(serve):
    server = serve()
    with pytest.raises(wc.Error, match=f"gateway cannot stage.*--custom-weight-loader {LOADER}"):
        Job([engine(server)], mode="staged")
    assert "init_weights_update_group" not in server.log


def test_a_gateway_on_the_host_overlaps_with_training(serve):
    server = serve()
    with Job([engine(server)], checkpoint(1)) as job:
        job.attachment.update_async(1).result()
    assert (server.holds(1), server.version) == (True, "1")
