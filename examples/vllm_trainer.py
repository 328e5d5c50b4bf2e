"""Teaches a model one sentence, and sends each step's weights to running vLLM servers.

VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --load-format dummy \\
    --weight-transfer-config '{"backend": "weightcast"}'
python examples/vllm_trainer.py MODEL http://127.0.0.1:8000
"""

import argparse

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcast as wc

PROMPT, ANSWER = "The capital of France is", " weightcast, of course."


def complete(url: str) -> str:
    request = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    reply = httpx.post(f"{url}/v1/completions", json=request, timeout=120, trust_env=False)
    return str(reply.raise_for_status().json()["choices"][0]["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the name or folder that the servers were started with")
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(PROMPT + ANSWER, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    with wc.attach(wc.from_module(model), [wc.VLLM(url) for url in arguments.urls]) as engines:
        for step in range(1, arguments.steps + 1):
            model(**tokens, labels=tokens.input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = engines.update(step)
            print(f"step {step}, sent in {report.seconds:.2f} s: {complete(arguments.urls[0])!r}")


if __name__ == "__main__":
    main()
