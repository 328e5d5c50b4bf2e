import gc
import weakref

import pytest
import sample
import torch

import weightcast as wc


class SwappedHalves(wc.Layout):
    def post_process(self, parameter, canonical):
        assert parameter.layout is self
        assert not torch.is_grad_enabled()
        parameter.runtime[0].copy_(canonical[0].roll(4, 0))


class Transposed(wc.Layout):
    def in_place(self):
        return True

    def runtime_specs(self, canonical):
        return [wc.TensorSpec(it.spec.name, it.spec.dtype, it.spec.shape[::-1]) for it in canonical]

    def restore(self, parameter, overwrite):
        assert overwrite in (wc.Overwrite.whole, wc.Overwrite.part)
        return [tensor.T for tensor in parameter.runtime]

    def post_process(self, parameter, canonical):
        pass


def local(name, tensor, role=wc.Role.projection):
    spec = wc.TensorSpec(name, tensor.dtype, tensor.shape)
    return wc.LocalTensor(spec, [wc.Part(spec, wc.Box.whole(spec.shape), (0, 0))], role=role)


def through(layout, tensor):
    """The runtime tensors that an update makes of `tensor`."""
    parameter = wc.Parameter.allocate([local("w", tensor)], layout)
    rollout = wc.Rollout(parameters=[parameter])
    with sample.served(sample.trainer({"w": tensor}), rollout) as (source, _):
        source.update(1)
        source.check()
    return parameter.runtime


def test_python_layouts_make_the_runtime_tensors():
    tensor = sample.weights()["a"]
    assert torch.equal(through(SwappedHalves(), tensor)[0], tensor.roll(4, 0))
    assert torch.equal(through(Transposed(), tensor)[0], tensor.T)


def test_a_built_in_layout_keeps_a_python_one_alive_and_then_lets_go():
    inner = SwappedHalves()
    watched = weakref.ref(inner)
    outer = wc.transposed_layout(inner)
    del inner
    gc.collect()
    assert isinstance(outer, wc.Layout)
    tensor = sample.weights()["a"]
    assert torch.equal(through(outer, tensor)[0], tensor.roll(4, 0).T)
    del outer
    gc.collect()
    assert watched() is None


def test_a_rule_quantises_by_role():
    tensor = sample.weights()["a"].bfloat16()
    tensors = [local("w", tensor), local("norm", tensor, wc.Role.other)]
    weight, norm = wc.allocate_parameters(tensors, wc.layout_rule("fp8-channel"))
    assert [it.dtype for it in norm.runtime] == [torch.bfloat16]
    assert weight.canonical == tensors[:1]
    codes, scales = through(weight.layout, tensor)
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (8, 1))
    torch.testing.assert_close(codes.float() * scales, tensor.float(), rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("scales", "shape"), [("block", (2, 1)), ("channel", (256, 1)), ("tensor", (1,))]
)
def test_fp8_scales_go_by_name(scales, shape):
    canonical = [local("w", torch.empty(256, 128))]
    assert wc.fp8_layout(scales).runtime_specs(canonical)[1].shape == shape


def test_a_rules_own_exception_comes_out_as_itself():
    error = KeyError("no layout for this")
    with pytest.raises(KeyError) as caught:
        wc.allocate_parameters([local("w", torch.empty(2, 2))], sample.raising(error))
    assert caught.value is error


def test_a_layout_that_returns_the_wrong_thing_fails_the_update():
    class Careless(Transposed):
        def restore(self, parameter, overwrite):
            return parameter.runtime[0].T

    with pytest.raises(wc.HookError, match="expected a list"):
        through(Careless(), sample.weights()["a"])
    with pytest.raises(wc.UsageError, match=r"an instance of weightcast\.Layout"):
        through(Careless, sample.weights()["a"])
