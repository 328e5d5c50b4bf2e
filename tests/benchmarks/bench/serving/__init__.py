"""Updates of real vLLM servers under load. These modules run in .env-vllm."""
