"""Models and arguments that the adapters refuse, because of their tensors or their wrappers."""

import cpu_shims  # noqa: F401
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.distributed import TorchFullyShardedDataParallel
from megatron.core.transformer import MLATransformerConfig
from models import config_of
from one_rank import NORM, QWEN, assert_equal, build, exported, loading, sent
from te_stand_in import GroupedTensor

import weightcast as wc
from weightcast._adapters.megatron import _options

pytestmark = pytest.mark.usefixtures("process_group")


def test_a_tensor_that_the_model_gains_later_is_refused_unless_it_is_skipped(model):
    expected = exported(model)
    with loading(wc.from_megatron(model, QWEN, skip=["value_*"])) as update:
        model.value_head = torch.nn.Linear(32, 1, bias=False)
        assert_equal(update(), expected)
        model.lora_a = torch.nn.Parameter(torch.zeros(1))
        with pytest.raises(wc.HookError, match="gained or lost lora_a since"):
            update()


def test_a_name_that_no_rule_maps_is_refused_until_it_is_skipped(model):
    expected = exported(model)
    model.value_head = torch.nn.Linear(32, 1, bias=False)
    model.decoder.layers[2].register_buffer("kept", torch.zeros(1))
    model.decoder.layers[2].register_buffer("scratch", torch.zeros(1), persistent=False)

    with pytest.raises(wc.ModelError, match=r"maps: value_head.weight, decoder.layers.2.kept\. "):
        wc.from_megatron(model, QWEN)
    assert_equal(sent(wc.from_megatron(model, QWEN, skip=["value_*", "*.kept"])), expected)


def test_multi_token_prediction_is_refused_until_it_is_skipped():
    model = build(mtp_num_layers=1)
    with pytest.raises(wc.ModelError, match=r'maps: mtp\.layers\.0.*skip=\["mtp\.\*"\]'):
        wc.from_megatron(model, QWEN)

    assert_equal(sent(wc.from_megatron(model, QWEN, skip=["mtp.*"])), exported(model))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"attention_bias": True}, r"Missing: decoder.layers.0.*linear_qkv.bias"),
        (
            "qwen3",
            {"intermediate_size": 64},
            r"linear_fc1.weight is \[96, 32\] and not \[128, 32\]",
        ),
        (
            "qwen3",
            {"vocab_size": 200},
            r"word_embeddings.weight is \[128, 32\] and not \[200, 32\]",
        ),
        ("qwen3", {"num_hidden_layers": 5}, "num_hidden_layers=5, but .* built for 4;"),
        ("qwen3", {"tie_word_embeddings": True}, "tie_word_embeddings=True, but .* False"),
        # Every shape fits, but the rows of linear_qkv would go to the wrong tensors.
        ("qwen2", {"num_attention_heads": 4, "num_key_value_heads": 2}, "num_attention_heads=4"),
    ],
)
def test_another_models_config_is_refused(family, changes, message):
    with pytest.raises(wc.ModelError, match=message):
        wc.from_megatron(build(config_of(family)), config_of(family, **changes))


def test_skip_is_not_advised_for_a_lora_adapter(model):
    model.decoder.layers[0].mlp.linear_fc1.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(wc.ModelError, match="merge the adapter") as raised:
        wc.from_megatron(model, QWEN)
    assert "skip" not in str(raised.value)


def test_from_module_takes_a_megatron_model_only_if_it_is_whole(model):
    assert NORM in sent(wc.from_module(model))
    for size in "tensor", "expert", "pipeline":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config, f"{size}_model_parallel_size", 2)
            with pytest.raises(wc.UsageError, match="one rank's part of a Megatron model"):
                wc.from_module(model)


def test_a_stream_takes_a_parameter_only_if_it_is_whole(model, monkeypatch):
    def gathered():
        for name, parameter in model.named_parameters():
            whole = parameter.detach().clone()
            vars(whole).update(vars(parameter))
            yield name, whole

    assert NORM in sent(wc.from_stream(model.named_parameters))
    monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_world_size", lambda: 2)
    assert NORM in sent(wc.from_stream(gathered))
    with pytest.raises(wc.Error, match=r"word_embeddings\.weight is one rank's slice"):
        sent(wc.from_stream(model.named_parameters))


def test_an_option_that_reorders_rows_is_refused_though_every_shape_fits():
    with pytest.raises(wc.ModelError, match="build the model with rotary_interleaved=False"):
        wc.from_megatron(build(rotary_interleaved=True), QWEN)


@pytest.mark.parametrize("rule", _options._ALWAYS + _options._WHEN_RECEIVING)
def test_each_refused_option_is_one_of_megatrons_and_off_by_default(model, rule):
    defaults = MLATransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    for field, supported in rule.fields.items():
        assert getattr(defaults, field) == supported
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config, field, 2, raising=False)
            with pytest.raises(wc.ModelError, match=f"{field}=2 .* with {field}={supported}"):
                wc.into_megatron(model, QWEN)


def test_fsdp_is_refused(model):
    wrapper = TorchFullyShardedDataParallel.__new__(TorchFullyShardedDataParallel)
    torch.nn.Module.__init__(wrapper)  # its own constructor needs a GPU
    wrapper.module = model
    with pytest.raises(wc.ModelError, match="TorchFullyShardedDataParallel shards parameters"):
        wc.from_megatron(wrapper, QWEN)


def test_a_quantised_parameter_is_refused(model):
    model.decoder.final_layernorm.weight = torch.nn.Parameter(GroupedTensor((32,), torch.zeros(32)))
    model.decoder.final_layernorm.weight.rowwise_data = torch.zeros(32, dtype=torch.uint8)
    with pytest.raises(wc.ModelError, match=f"Not plain memory: {NORM} is a GroupedTensor"):
        wc.from_megatron(model, QWEN)


def test_wrong_arguments_are_refused(model):
    for chunks, config, skip, message in [
        ([], QWEN, (), "no model chunks"),
        ([model, model], QWEN, (), "give each of this rank's chunks once"),
        (model.decoder, QWEN, (), "a chunk is a TransformerBlock"),
        (model, model.config, (), "config is a TransformerConfig"),
        (model, QWEN, "mtp.*", "skip is .* must be a list of names"),
    ]:
        with pytest.raises(wc.UsageError, match=message):
            wc.from_megatron(chunks, config, skip=skip)


def test_a_missing_virtual_stage_is_refused(model):
    model.config.virtual_pipeline_model_parallel_size = 2
    with pytest.raises(wc.UsageError, match=r"has 2 virtual stages .* those of \[0\]"):
        wc.from_megatron(model, QWEN)


@pytest.mark.parametrize("text", ['{"model_type": ', "[]"])
def test_a_damaged_config_is_a_model_error(model, tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    for adapter in wc.from_megatron, wc.into_megatron, wc.check_megatron:
        with pytest.raises(wc.ModelError, match=r"not the text of a config\.json"):
            adapter(model, tmp_path)
