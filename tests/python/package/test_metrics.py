"""A report as flat numbers."""

import json

import sample

import weightcast as wc


def test_every_report_gives_the_same_keys_with_plain_floats():
    with sample.served(sample.trainer(), sample.rollout(), wc.Options(delta=True)) as (source, _):
        dense, unchanged = source.update(4), source.update(5)
    metrics = dense.metrics()
    assert metrics.keys() == unchanged.metrics().keys()
    assert {type(it) for it in metrics.values()} == {float}
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    size = sum(it.nbytes for it in sample.weights().values())
    expected = {
        "version": 4,
        "seconds": dense.seconds,
        "pause_seconds": dense.pause_seconds,
        "transfer_seconds": dense.phases.transfer,
        "bytes_sent_max": size,
        "dense_bytes": size,
        "engines": 1,
        "dropped": 0,
        "changed": 1,
    }
    assert {name: metrics[f"weightcast/{name}"] for name in expected} == expected
    assert unchanged.metrics("sync_")["sync_changed"] == 0
