"""A tiny checkpoint for each version, requests to a server, and cold loads that judge those."""

import itertools

from in_process import in_a_fork, launch_another, saved, tiny
from rollouts import PROMPTS, chunks_of, claims_by_version, save_tokenizer
from vllm_servers import serve

import weightcast as wc

# In float32, neither batches nor the prefix cache change a token's bits. `_compare` checks that.
SETTINGS = {"dtype": "float32", "max_model_len": 4096, "max_num_seqs": 16}
GREEDY = {"temperature": 0, "ignore_eos": True}
# The API server forks the engine's process, and the worker runs in that.
_AS_ON_ONE_GPU = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}


class Checkpoints:
    """No two versions are alike. Version None is what servers start from."""

    def __init__(self, root):
        self._root = root
        save_tokenizer(self[None])

    def __getitem__(self, version):
        folder = self._root / str(version)
        if not folder.exists():
            saved(tiny("llama", seed=version or 0, max_position_embeddings=4096), folder)
        return folder

    def serve(self, *flags, port=None):
        flags += tuple(f"--{name.replace('_', '-')}={it}" for name, it in SETTINGS.items())
        return serve(self[None], *flags, port=port, **_AS_ON_ONE_GPU)

    def judge(self, samples):
        """Each span must be, bit for bit, what a cold load of its version makes of its context."""
        claims = [(self[version], it) for version, it in claims_by_version(samples).items()]
        for some in itertools.batched(claims, 8, strict=False):
            in_a_fork(_compare, claims=some)


def _compare(claims):
    from vllm import SamplingParams

    for folder, by_context in claims:
        llm = launch_another(folder, weight_transfer_config=None, **SETTINGS)

        def generate(lengths, llm=llm):
            prompts = [{"prompt_token_ids": list(it)} for it in lengths]
            shared = GREEDY | {"logprobs": 0, "detokenize": False}
            sampling = [SamplingParams(max_tokens=it, **shared) for it in lengths.values()]
            results = llm.generate(prompts, sampling, use_tqdm=False)
            assert wc.versions_of(results[0])[0].spans == ((None, 0, sampling[0].max_tokens),)
            outputs = [it.outputs[0] for it in results]
            return [
                [(token, step[token].logprob) for token, step in zip(*pair, strict=True)]
                for pair in ((it.token_ids, it.logprobs) for it in outputs)
            ]

        if folder == claims[0][0]:
            probes = {tuple(prompt): 8 for prompt in PROMPTS}
            alone = [generate({prompt: 8})[0] for prompt in probes]
            assert generate(probes) == alone, "on this processor, batches change a token's bits"
        lengths = {context: max(map(len, claimed)) for context, claimed in by_context.items()}
        for claimed, cold in zip(by_context.values(), generate(lengths), strict=True):
            for steps in claimed:
                assert steps == cold[: len(steps)], f"{steps} is not version {folder.name}'s {cold}"


def complete(server, samples, tokens, stream):
    """Fills the samples, in which equal prompts are neighbours, through /v1/completions."""
    prompts = [prompt for prompt, _ in itertools.groupby(it.prompt for it in samples)]
    body = {"prompt": prompts, "n": len(samples) // len(prompts), "max_tokens": tokens}
    body |= GREEDY | {"logprobs": 0, "return_token_ids": True, "stream": stream}
    if body["n"] > 1:  # vLLM refuses several samples at a temperature of 0
        body |= {"temperature": 1, "top_k": 1}
    for chunk in chunks_of(server.http, "/v1/completions", body):
        record(samples, chunk, wc.versions_of(chunk))
    return samples


def record(samples, chunk, versions):
    """Adds what any of vLLM's routes has answered to its samples."""
    for choice in chunk["choices"]:
        sample, found = samples[choice["index"]], choice["logprobs"] or {}
        scores = found.get("token_logprobs") or [it["logprob"] for it in found.get("content") or ()]
        sample.steps += zip(choice.get("token_ids") or (), scores, strict=True)
        if choice["finish_reason"]:
            sample.versions = versions.pop(choice["index"])
            sample.is_aborted = choice["finish_reason"] == "abort"
    assert not versions
