# shellcheck shell=bash
# Makes .env-vllm, which adds vLLM to .env. Sourced by launch/test.

# shellcheck source=tests/python/uv.sh
source "${root:?}/tests/python/uv.sh"
make_uv_venv vllm
