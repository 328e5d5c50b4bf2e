"""Encoders and routers for which a server caches old results, against the stand-in."""

import pytest
import torch
from jobs import Job, engine
from offers import NOVEL, record_loads, refused, sending
from stand_in_model import CONFIG, checkpoint

import weightcast as wc

TOWER = "visual.blocks.0.weight"
SEEING = NOVEL | {"vision_config": {}}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dialect": "slime"}, "cannot flush the embeddings"),
        ({"language_only": True}, "runs its encoder elsewhere"),
        ({"dialect": "slime", "rl_on_policy_target": "fsdp"}, None),
        ({}, None),
    ],
)
def test_an_encoder_may_change_only_where_the_server_follows(serve, settings, reason):
    tower = torch.randn(64, 64)
    server = serve(config=SEEING, stored=checkpoint(0) | {TOWER: tower}, **settings)
    loaded = record_loads(server)
    weights = checkpoint(1) | {TOWER: tower.bfloat16()}
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[TOWER][0, 0] += 1
        if reason:
            with pytest.raises(wc.EngineError, match=f"changed {TOWER}.*{reason}"):
                job.update(2)
            assert TOWER not in loaded
        else:
            job.update(2)
            assert loaded[TOWER].equal(weights[TOWER])


def test_an_encoder_that_cannot_be_compared_is_refused_by_an_older_server(serve):
    weights = checkpoint(1) | {TOWER: torch.ones(2)}
    refused(serve("slime", config=SEEING, listed=weights), "cannot flush the embeddings", weights)


def test_glms_routers_are_refused_where_the_server_would_keep_a_copy_of_the_old(serve):
    config = CONFIG | {"model_type": "glm4_moe"}
    refused(serve("slime", config=config), "GLM's old routers", checkpoint(1))
    for server, frozen in [
        (serve("slime", config=config, blocked=False), ["*.mlp.gate.weight"]),
        (serve("session", config=config), []),
    ]:
        with Job([engine(server, frozen=frozen)]) as job:
            job.update(1)
