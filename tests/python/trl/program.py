"""A TRL program with a tiny model, which compares the server with the trainer as it runs."""

import peft
import torch
import trl
from datasets import Dataset

STEPS = 3
CLOSE = 0.02  # the mean error of log-probabilities that bfloat16 may cause
LORA = {"r": 4, "target_modules": "all-linear"}
PROMPT = list(range(3, 43))
WORDS = 300


def reward(completion_ids, **_):
    return [float(sum(it)) for it in completion_ids]


def trainer_for(url, folder, output, kind="GRPO", lora=None, **settings):
    settings = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": url,
        "vllm_server_timeout": 10,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": STEPS,
        "learning_rate": 0.02 if lora else 0.003,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | settings
    return getattr(trl, f"{kind}Trainer")(
        model=str(folder),
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(output_dir=str(output), **settings),
        train_dataset=Dataset.from_dict({"prompt": [f"w{it} w{it + 1}" for it in range(3, 35)]}),
        peft_config=lora and peft.LoraConfig(**lora),
    )


@torch.no_grad()
def scores_of(trainer):
    """By the trainer's own method. Under ZeRO-3, a plain forward pass would break its next step."""
    tokens = torch.tensor([PROMPT])
    arguments = (trainer.model_wrapped, tokens, torch.ones_like(tokens), len(PROMPT) - 1)
    return trainer._get_per_token_logps_and_entropies(*arguments)[0][0]


def train_and_compare(trainer, server):
    """Each time that TRL generates, the server must have this step's policy, and not the last's."""
    generation, history = trainer.vllm_generation, []
    generate = generation.generate

    def compare_and_generate(*arguments, **named):
        history.append(scores_of(trainer))
        if trainer.accelerator.is_main_process:
            served = torch.tensor(server.scores(PROMPT, model=generation.vllm_client.model))
            errors = [(served - it).abs().mean().item() for it in history]
            print(f"step {len(history)}: the server is {errors} from each step's policy")
            assert errors[-1] < CLOSE
            assert all(it > 3 * errors[-1] for it in errors[:-1])
            assert server.get("/weight_info")["weight_version"] == str(len(history))
        return generate(*arguments, **named)

    generation.generate = compare_and_generate
    trainer.train()
    assert len(history) == STEPS
    logged = [it for it in trainer.state.log_history if "loss" in it]
    assert [it["weightcast/version"] for it in logged] == list(range(1, STEPS + 1))
    assert generation.weightcast.report.metrics().items() <= logged[-1].items()
    return generation.weightcast.report
