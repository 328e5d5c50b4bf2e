"""What is particular to vllm-ascend, vLLM's platform for Ascend NPUs."""

import torch

from weightcast import ModelError

DEVICE = "npu"

_STRIDED_FORMATS = {0, 1, 2, 30}  # CANN's numbers for NCHW, NHWC, ND and NCDHW


def check_settings() -> None:
    from vllm_ascend.ascend_config import get_ascend_config

    settings = get_ascend_config()
    if settings.weight_nz_mode:  # its worker would raise once the server is paused
        raise ModelError(
            "vllm-ascend takes no update while its weight_nz_mode is on; "
            """start it with --additional-config '{"weight_nz_mode": 0}'"""
        )
    if getattr(settings.eplb_config, "dynamic_eplb", False):
        raise ModelError("the server moves experts between workers; start it without dynamic_eplb")
    if getattr(getattr(settings, "expert_offload_config", None), "enabled", False):
        raise ModelError(
            "the server refills its experts from copies that no update reaches; "
            "start it without expert_offload_config"
        )


def is_strided(tensor: torch.Tensor) -> bool:
    """Fused MC2 keeps experts in the blocked NZ format, whatever `weight_nz_mode` says."""
    import torch_npu

    return int(torch_npu.get_npu_format(tensor)) in _STRIDED_FORMATS
