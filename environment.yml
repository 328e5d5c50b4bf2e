name: weightcast
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. nvcc 13.0 refuses g++ 16.
  - binutils
  - cmake
  - cxx-compiler
  - gxx=15
  - ninja
  # The library and the command
  - asio
  - cli11
  - libsodium
  - libtorch>=2.13
  - nlohmann_json
  - openmpi=5
  - pytorch=*=cpu*
  - spdlog
  - ucx
  - xxhash
  - zstd
  # The Python package
  - httpx
  - mpi4py
  - pip
  - pybind11
  - scikit-build-core
  - tqdm
  # Tests and examples
  - gmock
  - gtest
  - libnuma # vLLM's CPU kernels link to it
  - numpy
  - prometheus_client
  - pytest
  - safetensors
  - transformers>=5
  - uv
