"""Keeps vLLM on loopback, silent towards the outside, and small."""

import os

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
)
