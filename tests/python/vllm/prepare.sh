# shellcheck shell=bash
# Makes .env-vllm, which adds vLLM to .env. Sourced by launch/test.

# shellcheck source=tests/python/uv.sh
source "${root:?}/tests/python/uv.sh"
make_uv_venv vllm

# Qwen3.5 imports torchvision. PyPI's build has operators that need CUDA's libraries, and cannot be
# imported while this file describes them. Nothing calls them. uv's cache shares the file's inode.
for described in "$root"/.env-vllm/lib/python*/site-packages/torchvision/_meta_registrations.py; do
  if [[ -s $described ]]; then
    rm "$described" && touch "$described"
  fi
done
