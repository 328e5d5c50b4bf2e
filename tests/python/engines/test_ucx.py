"""Stand-in servers that are attached over UCX."""

import dataclasses

from driving import attach
from stand_in import StandIn, weights


def test_updates_reach_servers_before_and_after_a_release(options, monkeypatch):
    monkeypatch.delenv("UCX_MEM_EVENTS", raising=False)  # users have UCX's memory hooks
    one, other = StandIn(), StandIn(2)
    options = dataclasses.replace(options, transport="ucx", share_rings=False)
    with attach(one, other, options=options) as engines:
        for version in (1, 2):
            assert engines.update(version).bytes_received_max > 0
            assert one.holds(weights(version))
            assert other.holds(weights(version))
            engines.check()
            engines.release()
