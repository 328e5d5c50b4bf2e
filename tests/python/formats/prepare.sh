# shellcheck shell=bash
# Makes .env-formats, which adds the libraries that define quantisation formats to .env. Sourced by
# launch/test.

# shellcheck source=tests/python/uv.sh
source "${root:?}/tests/python/uv.sh"
make_uv_venv formats
