"""Real servers die, come back, and are added and removed, while another generates."""

import contextlib
import dataclasses

import pytest
from rollouts import await_that
from servers import started
from small_moe import OPTIONS, attached, client, loads_from_disk, write
from test_staged import PAUSE, assert_serves

import weightcast as wc

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_a_busy_server_that_has_restarted_rejoins_and_catches_up(tmp_path, mode):
    options = dataclasses.replace(OPTIONS, mode=mode, min_engines=1)

    @contextlib.contextmanager
    def start(flags="", **arguments):
        with started(write(tmp_path / "0", 0), f"--sleep-on-idle {flags}", **arguments) as server:
            server.from_disk = from_disk
            yield server

    def fitness():
        return [it.is_fit for it in engines.status()]

    def catch_up(newcomer):
        pauses = steady.count(PAUSE)
        with steady.long_request() as request:
            await_that(lambda: "catch_up" in engines.status()[1].reason, "it had joined")
            assert not engines.catch_up().dropped
            assert fitness() == [True, True]
            assert not request.done()
        assert steady.count(PAUSE) == pauses
        assert_serves(newcomer, 2)

    from_disk = {}
    with start() as steady, contextlib.ExitStack() as life:
        from_disk |= loads_from_disk(steady, tmp_path, (1, 2, 0))
        first = life.enter_context(start())
        mortal = client(first.url)
        with attached(steady.url, mortal, options=options) as (engines, update):
            update(1)
            assert fitness() == [True, True]
            life.close()
            await_that(lambda: fitness() == [True, False], "the death was noticed")
            update(2)

            # It claims the current version, and is busy before the trainer may reach it.
            mortal.inspect = refuse
            with start("--weight-version 2", port=first.port) as second:
                with second.long_request() as request:
                    assert fitness() == [True, False]
                    del mortal.inspect
                    assert request.result()["meta_info"]["finish_reason"]["type"] == "abort"
                await_that(lambda: mortal.version() is None, "the server was labelled")
                assert fitness() == [True, False]
                catch_up(second)

                with pytest.raises(wc.EngineError, match=f"same server as .*{second.url}"):
                    engines.add(client(f"http://localhost:{second.port}"))
                assert_serves(second, 2)

                engines.remove(mortal)
                assert update(1).engines == 1
                assert_serves(second, 2)
                update(2)
                engines.add(mortal)
                assert (fitness(), mortal.version()) == ([True, False], None)
                catch_up(second)
                assert update(0).engines == 2
                assert_serves(second, 0)
        assert_serves(steady, 0)


def refuse(is_partial):
    raise wc.EngineError("not yet")
