"""The rows that `weightcast plan` predicts for nodes of GPUs. Nothing in them is measured."""

from collections.abc import Iterator
from typing import Any

from bench.figures import Figure
from bench.testbed import MODELS, Testbed, records_of

NICS = 8
NODES = f"--transport nccl --ranks-per-node 8 --nics {NICS} --link 400gbit"


def forecast(model: str, trainer: str, rollout: str) -> dict[str, Any]:
    job = ["--model", str(MODELS / model), "--trainer", trainer, "--rollout", rollout]
    return records_of(["weightcast", "plan", *job, *NODES.split(), "--json"])[0]


def bound_of(plan: dict[str, Any]) -> float:
    """The seconds for the bytes that the busiest node cannot avoid, whatever the plan."""
    most = max(node["unavoidable_bytes"] for node in plan["nodes"])
    return float(most / plan["link_bytes_per_second"])


def predicted(testbed: Testbed) -> Iterator[Figure]:
    trainer, rollout = "pp=16,dp=16,ep=16", "tp=32,replicas=8"
    if testbed.is_tiny:
        trainer, rollout = "pp=8", "tp=8"
    plan = forecast("deepseek-v3", trainer, rollout)
    seconds, least = plan["predicted_seconds"], bound_of(plan)
    work = f"Predicted, {NICS} NICs a node: DeepSeek-V3, `{trainer}` to `{rollout}`"
    evidence = f"Predicted {seconds:.3g} s, without packing or control; the bound is {least:.3g} s"
    yield Figure(work, seconds / least, "x the links' bound", evidence, at_most=1.25)

    trainer, rollout = "dp=8", "tp=1,replicas=32"
    plan = forecast("llama-8b", trainer, rollout)
    work = f"Predicted: Llama 8B, `{trainer}` to `{rollout}`"
    received = [nic["bytes_received"] for nic in plan["nodes"][-1]["nics"]]
    evidence = (
        f"The busiest takes {max(received) / sum(received):.0%} of a node's bytes. "
        f"Predicted {plan['predicted_seconds']:.3g} s; the bound is {bound_of(plan):.3g} s"
    )
    yield Figure(work, plan["nics_in_use"], f"of {NICS} NICs in use", evidence, at_least=NICS)
