"""vLLM. `_client` runs in the trainer, and `_worker` in each of the server's workers."""

import contextlib

BACKEND = "weightcast"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    from weightcast._engines.vllm._replies import report_versions

    with contextlib.suppress(ValueError):  # a process may load its plug-ins twice
        WeightTransferEngineFactory.register_engine(
            BACKEND, "weightcast._engines.vllm._worker", "WeightcastEngine"
        )
    report_versions()
