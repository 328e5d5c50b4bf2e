# shellcheck shell=bash
# Makes .env-vllm, with vLLM and a weightcast built against its torch. Sourced by launch/test.

prepare_vllm() {
  local here=${root:?}/tests/python/vllm environment
  make_environment .env-vllm "$here/environment.yml"
  environment=$(prefix_of .env-vllm) # which with_toolchain then uses

  "$environment/bin/uv" pip install --quiet --system-certs --python "$environment/bin/python" \
    --requirements "$here/requirements.txt" --excludes "$here/excluded.txt" ||
    die "could not install vLLM"

  # The build folder is kept, and Python files are read from the checkout.
  say "building weightcast against vLLM's torch"
  with_toolchain WEIGHTCAST_MPI=OFF WEIGHTCAST_CUDA=OFF CXX="$environment/bin/g++" \
    CMAKE_PREFIX_PATH="$environment" \
    CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}" \
    python -m pip install --quiet --root-user-action=ignore --no-index --no-deps \
    --no-build-isolation --config-settings=build-dir="$environment/build" --editable "$root" ||
    die "could not build weightcast in $environment"
}

prepare_vllm
