"""Casts, overflows and quantised codes, against the stand-in."""

import json

import pytest
import torch
from jobs import Job, engine
from offers import FP8, NORM, NOVEL, OUTPUT, floats, record_loads, refused, sending
from stand_in_model import CONFIG, checkpoint

import weightcast as wc


def quantised(codes=FP8):
    scale = {f"{OUTPUT}_scale": torch.ones(64, 1)}
    return checkpoint(0) | {OUTPUT: checkpoint(0)[OUTPUT].to(codes)} | scale


def test_codes_are_not_cast_into_floats(either):
    for config in (CONFIG, NOVEL):
        weights = checkpoint(0) | {OUTPUT: checkpoint(0)[OUTPUT].to(torch.int8)}
        refused(either(config=config), "int8", weights)


SCHEME = {"quantization_config": {"quant_method": "compressed-tensors"}}
OTHER_CODES = {"model.layers.1.self_attn.o_proj.weight": torch.ones(64, 16, dtype=torch.int8)}


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"config": NOVEL | {"text_config": SCHEME}}, checkpoint(0), "trainer's are not"),
        ({"config": NOVEL, "torchao_config": "int8wo"}, checkpoint(0), "trainer's are not"),
        (
            {"config": NOVEL | SCHEME},
            quantised(torch.bfloat16) | OTHER_CODES,
            "bfloat16 beside .*weight_scale",
        ),
        ({"config": NOVEL | SCHEME, "stored": quantised(torch.int8)}, quantised(), "int8.*float8"),
        (
            {"config": NOVEL | SCHEME, "stored": quantised() | OTHER_CODES},
            quantised(),
            "layers.1.*int8.*bfloat16",
        ),
    ],
    ids=["nested scheme", "torchao", "stale scale", "other codes", "one layer in floats"],
)
def test_the_gateway_casts_nothing_into_codes(serve, settings, weights, message):
    refused(serve(**settings), message, weights)


BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def in_blocks():
    specs = wc.Model.parse(json.dumps(CONFIG | BLOCKS)).tensors()
    return {spec.name: torch.ones(spec.shape).to(spec.dtype) for spec in specs}


def test_a_scheme_from_the_servers_flags_outranks_its_folder(serve):
    flags = {"load_format": "dummy", "json_model_override_args": json.dumps(BLOCKS)}
    server, weights = serve(stored=checkpoint(0), **flags), in_blocks()
    mixed = {name: it for name, it in weights.items() if name != f"{OUTPUT}_scale_inv"}
    refused(server, "o_proj.*codes cannot be cast", mixed | {OUTPUT: checkpoint(0)[OUTPUT]})
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
    assert (loaded.keys(), loaded[OUTPUT].dtype) == (weights.keys(), FP8)


def test_calibrated_cache_scales_must_outlast_dummy_weights_if_the_cache_uses_them(serve):
    stored = in_blocks() | {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    settings = {"config": CONFIG | BLOCKS, "stored": stored, "load_format": "dummy"}
    server = serve(kv_cache_dtype="fp8_e4m3", **settings)
    refused(server, "dummy.*k_scale", in_blocks())
    Job([engine(server)], stored).attachment.close()
    Job([engine(serve(**settings))], in_blocks()).attachment.close()


def test_the_gateway_passes_on_codes_and_their_unrounded_scales(serve):
    weights = quantised() | {f"{OUTPUT}_scale": torch.full((64, 1), 1.0001)}
    server = serve(config=NOVEL | SCHEME, stored=weights)
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        job.update(1)
    assert loaded[OUTPUT].view(torch.uint8).equal(weights[OUTPUT].view(torch.uint8))
    assert loaded[f"{OUTPUT}_scale"].equal(weights[f"{OUTPUT}_scale"])


@pytest.mark.parametrize("config", [CONFIG, NOVEL], ids=["known", "unknown"])
def test_what_a_server_keeps_in_float32_arrives_unrounded(either, config):
    server, weights = either(config=config), floats()
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        report = job.update(1)
    model, bias = server.workers[0].model, "model.layers.0.mlp.gate.e_score_correction_bias"
    assert model.get_parameter(bias).equal(weights[bias])
    assert model.get_parameter(OUTPUT).equal(weights[OUTPUT].bfloat16())
    assert report.bytes_received_max < 0.51 * sum(it.nbytes for it in weights.values())


def test_the_gateway_takes_routers_convolutions_and_stored_float32_unrounded(serve):
    shapes = {"a.gate.weight": (64, 64), "a.conv1d.weight": (64, 1, 4), "a.kept.weight": (64, 64)}
    weights = {name: torch.randn(it) for name, it in (shapes | {OUTPUT: (64, 64)}).items()}
    stored = {name: it if "kept" in name else it.bfloat16() for name, it in weights.items()}
    server = serve(config=NOVEL, stored=stored)
    loaded = record_loads(server)
    with Job([engine(server)], trainer=sending(weights, dtype=torch.bfloat16)) as job:
        job.update(1)
    torch.testing.assert_close(loaded, weights | {OUTPUT: stored[OUTPUT]}, rtol=0, atol=0)


@pytest.mark.parametrize("name", [OUTPUT, NORM])
@pytest.mark.parametrize(
    "settings", [{"dtype": "half"}, {"config": CONFIG | {"dtype": "float32"}}], ids=["flag", "auto"]
)
def test_what_would_overflow_a_float16_server_is_refused(either, settings, name):
    server, weights = either(**settings), checkpoint(1)
    server.workers[0].model.half()
    with Job([engine(server)], trainer=sending(weights)) as job:
        job.update(1)
        weights[name].view(-1)[3] = 1e5
        with pytest.raises(wc.WeightsError, match=name):
            job.update(2)
    assert (server.log.count("pause_generation"), server.version) == (1, "1")


def test_servers_of_two_dtypes_in_one_list_each_get_their_own_rounding(serve):
    wide, narrow, weights = serve(), serve(dtype="float16"), checkpoint(1)
    weights[OUTPUT][0, 0] = 1e-10  # which float16 flushes to zero
    with Job([engine(wide, narrow)], trainer=sending(weights)) as job:
        job.update(1)
        assert wide.workers[0].model.get_parameter(OUTPUT).equal(weights[OUTPUT])
        weights[OUTPUT][0, 0] = 1e5
        with pytest.raises(wc.WeightsError, match=OUTPUT):
            job.update(2)
