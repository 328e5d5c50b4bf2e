"""A plug-in that makes vLLM start sooner, by sparing it imports in further processes."""

import multiprocessing


def register():
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    if multiprocessing.parent_process():  # the engine's core, which has no threads of Ray's
        from vllm.v1.executor import multiproc_executor

        multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
