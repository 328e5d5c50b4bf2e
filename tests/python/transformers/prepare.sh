# shellcheck shell=bash
# Makes .env-transformers, with PyPI's newest release of the day. Sourced by launch/test.

# shellcheck source=tests/python/uv.sh
source "${root:?}/tests/python/uv.sh"
make_uv_venv transformers "$(date +%F)"
