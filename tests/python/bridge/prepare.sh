# shellcheck shell=bash
# Makes .env-bridge, which adds Megatron-core and Megatron-Bridge to .env. Sourced by launch/test.

# shellcheck source=tests/python/uv.sh
source "${root:?}/tests/python/uv.sh"
make_uv_venv bridge
