"""Servers whose config differs from the trainer's or ties weights, against the stand-in."""

import json

import pytest
from jobs import Job, engine
from offers import EMBEDDING, HEAD, NOVEL, refused, sending
from stand_in_model import CONFIG, checkpoint

import weightcast as wc


def test_another_rotary_base_is_refused_unless_it_is_named(either):
    server = either(config=CONFIG | {"rope_theta": 1e4})
    trainer = sending(checkpoint(1), config=CONFIG | {"rope_theta": 5e5, "use_cache": False})
    refused(server, "rope_theta", trainer=trainer)
    with Job([engine(server, config_differences=["*rope_theta"])], trainer=trainer) as job:
        job.update(1)
    assert server.holds(1)


ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("config", "override", "field"),
    [
        (CONFIG, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        (CONFIG | ROPE, {"rope_scaling": YARN}, "rope"),
        (NOVEL | {"text_config": {"eps": 1, "n": 2}}, {"text_config": {"eps": 3}}, "in [^,]*eps"),
    ],
)
def test_the_gateway_compares_what_the_servers_flags_override(serve, config, override, field):
    plain = serve(config=config)
    server = serve(config=config, json_model_override_args=json.dumps(override))
    with pytest.raises(wc.Error, match=f"{server.url}.*{field}"):
        Job([engine(plain, server)], trainer=sending(checkpoint(1), config=config))


def test_the_gateway_needs_the_servers_config(serve, tmp_path, monkeypatch):
    server = serve(model_path="maker/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    refused(server, "needs the server's config.json.*`config`")

    cached = tmp_path / "models--maker--model"
    for path, text in {"refs/main": "abc", "snapshots/abc/config.json": json.dumps(CONFIG)}.items():
        (cached / path).parent.mkdir(parents=True)
        (cached / path).write_text(text)
    with Job([engine(server)]) as job:
        job.update(1)
    assert server.holds(1)


@pytest.mark.parametrize("config", [CONFIG, NOVEL], ids=["known", "unknown"])
def test_tied_embeddings_take_only_equal_tensors(either, config):
    server, weights = either(config=config | {"tie_word_embeddings": True}), checkpoint(1)
    model = server.workers[0].model
    model.lm_head.weight = model.model.embed_tokens.weight
    weights[HEAD] = weights[EMBEDDING].clone()
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[HEAD][5, 5] += 1
        with pytest.raises(wc.WeightsError, match="lm_head"):
            job.update(2)
    assert model.lm_head.weight[:100].equal(weights[EMBEDDING])
    assert server.log.count("pause_generation") == 1


def test_the_gateway_refuses_a_tied_head_without_its_embedding(serve):
    server = serve(blocked=False, config=CONFIG | {"tie_word_embeddings": True})
    refused(server, "send the embedding too", frozen=[EMBEDDING])
