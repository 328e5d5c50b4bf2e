# shellcheck shell=bash
# Makes .env-verl, which adds verl and Ray to .env-vllm. Sourced by launch/test.

# shellcheck source=tests/python/vllm/prepare.sh
source "${root:?}/tests/python/vllm/prepare.sh"
make_uv_venv verl

for packages in "$root"/.env-verl/lib/python*/site-packages; do
  echo "${packages/.env-verl/.env-vllm}" >"$packages/vllm.pth"
done
