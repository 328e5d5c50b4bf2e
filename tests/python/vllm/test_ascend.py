"""The plug-in in a stand-in for vllm-ascend's worker, on the double of an NPU."""

import pytest
import torch
from in_process import SIZES, refused, sending
from transformers import LlamaConfig

import weightcast as wc

FORKED = True


def start(folder):
    from ascend_stand_in import StandInWorker

    LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    initial = checkpoint()
    return StandInWorker(folder, initial), initial


def checkpoint():
    from ascend_stand_in import SHAPES

    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def attach(tensors, worker, delta=False, **settings):
    server = wc.VLLM(worker.answer, **settings)
    return wc.attach(sending(tensors), [server], options=wc.Options(delta=delta))


def assert_holds(worker, tensors):
    first, second = tensors["kv_b_proj.weight"].chunk(2)
    expected = {
        **{name: it.mT if it.dim() == 3 else it for name, it in tensors.items()},
        **{f"listed.{at}": it.T for at, it in enumerate(tensors["listed.weight"])},
        "attention.W_UV": first,
        "W_UK_T": second.T,
    }
    del expected["listed.weight"]
    torch.testing.assert_close({k: it.cpu() for k, it in worker.weights().items()}, expected)


def addresses(worker):
    return {name: it.data_ptr() for name, it in worker.weights().items()}


@pytest.mark.parametrize("delta", [False, True])
def test_updates_transpose_once_and_keep_all_storage(tmp_path, delta):
    worker, tensors = start(tmp_path)
    before = addresses(worker)
    with attach(tensors, worker, delta) as engines:
        for version in (1, 2):
            tensors.update(checkpoint())
            engines.update(version)
            engines.check()
            assert_holds(worker, tensors)
            assert addresses(worker) == before


def test_sleeps(tmp_path):
    """Released memory raises at any access, so no step touches a pool that is asleep."""
    worker, initial = start(tmp_path)
    frozen = ["norm.weight", "listed.weight"]
    tensors = {name: it for name, it in checkpoint().items() if name not in frozen}
    worker.sleep(1)
    with attach(tensors, worker, frozen=frozen) as engines:
        worker.wake_up()
        engines.update(1)

        worker.sleep(2)
        worker.wake_up(["kv_cache"])
        with refused(worker, wc.EngineError, "asleep; wake its `weights`"):
            engines.update(2)
        worker.wake_up(["weights"])
        engines.update(2)
        assert_holds(worker, initial | tensors)

        worker.sleep(2)
        worker.wake_up(["weights"])
        engines.update(3, resume=False)
        engines.resume()
        assert "/wake_up" in worker.routes
        assert_holds(worker, initial | tensors)


def test_experts_in_lists_that_a_sleep_has_dropped_must_be_sent(tmp_path):
    worker, tensors = start(tmp_path)
    worker.sleep(2)
    worker.wake_up()
    del tensors["listed.weight"]
    with refused(worker, wc.EngineError, r"level-2 sleep.*restore listed\.weight"):
        attach(tensors, worker, frozen=["listed.weight"])


def test_settings_under_which_no_update_would_hold_are_refused(tmp_path):
    worker, tensors = start(tmp_path)
    settings = worker.settings
    for owner, name in [(settings, "weight_nz_mode"), (settings.eplb_config, "dynamic_eplb")]:
        setattr(owner, name, 1)
        with refused(worker, wc.EngineError, name):
            attach(tensors, worker)
        setattr(owner, name, 0)

    weight = worker.model.kv_b_proj.weight
    weight.data = weight.new_empty(0)  # as sparse attention does in some releases
    with refused(worker, wc.EngineError, "freed the kv_b_proj"):
        attach(tensors, worker)
