"""TRL's real trainers against a real vLLM server, in one process.

The tests that send adapters come first, since the others overwrite the base model.
"""

import pytest
from program import LORA, train_and_compare, trainer_for

import weightcast as wc
from weightcast.integrations import trl


def bytes_of(parameters):
    return sum(2 * it.numel() for it in parameters)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_lora_sends_the_adapter_alone(server, folder, tmp_path, kind):
    trl.enable(check=True)
    trainer = trainer_for(server.url, folder, tmp_path, kind, LORA, beta=0.01)
    report = train_and_compare(trainer, server)
    assert report.bytes_sent_max == bytes_of(
        it for it in trainer.model.parameters() if it.requires_grad
    )
    assert [it["id"] for it in server.get("/v1/models")["data"]] == [str(folder), "policy"]
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_name_that_is_taken_is_refused(server, folder, tmp_path):
    model = trainer_for(server.url, folder, tmp_path, lora=LORA, use_vllm=False).model
    with pytest.raises(wc.EngineError, match="already has a model named"):
        wc.attach(wc.from_lora(model, str(folder)), [wc.VLLM(server.url)])


def test_a_program_that_is_no_trainer_keeps_its_own_metrics(server, folder, tmp_path):
    trl.enable()
    generation = trainer_for(server.url, folder, tmp_path, lora=LORA).vllm_generation

    class Program:
        def __init__(self):
            self._metrics = {}
            generation._init_vllm()  # as making a VLLMGeneration does

    program = Program()
    generation.sync_weights()
    generation.weightcast.close()
    assert (generation.weightcast.report.version, program._metrics) == (1, {})


def test_requests_stop_naming_the_adapter_once_it_is_merged(server, folder, tmp_path):
    trl.enable()
    trainer = trainer_for(server.url, folder, tmp_path, lora=LORA)
    generation = trainer.vllm_generation
    generation.sync_weights()
    assert (generation.vllm_client.model, generation.lora_name) == ("policy", "policy")
    trainer.model.lm_head.requires_grad_()
    generation.weightcast.close()
    generation.sync_weights()
    generation.weightcast.close()
    assert (generation.vllm_client.model, generation.lora_name) == (str(folder), None)


def test_dora_is_merged(server, folder, tmp_path, caplog):
    trl.enable(check=True)
    trainer = trainer_for(server.url, folder, tmp_path, lora=LORA | {"use_dora": True})
    train_and_compare(trainer, server)
    assert "sends merged weights, since it has `use_dora`" in caplog.text


def test_lora_is_merged_on_request(server, folder, tmp_path):
    trl.enable(check=True, merge_lora=True)
    trainer = trainer_for(server.url, folder, tmp_path, lora=LORA)
    train_and_compare(trainer, server)
    assert trainer.vllm_generation.vllm_client.model == str(folder)


def test_full_training_in_staged_mode(server, folder, tmp_path):
    trl.enable(check=True, options=wc.Options(mode="staged"))
    trainer = trainer_for(server.url, folder, tmp_path)
    report = train_and_compare(trainer, server)
    assert report.bytes_sent_max == bytes_of(trainer.model.parameters())


def test_colocation_is_refused(folder, tmp_path):
    trl.enable()
    with pytest.raises(wc.UsageError, match='vllm_mode is "colocate"'):
        trainer_for(None, folder, tmp_path, vllm_mode="colocate")
