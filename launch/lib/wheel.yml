# What launch/wheel builds with. It fills in the words between @ signs. The compiler and the sysroot
# decide which systems the wheel runs on: g++ 11 has the libstdc++ of RHEL 9 and Ubuntu 22.04.
name: weightcast-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_@PLATFORM@=11
  - sysroot_@PLATFORM@=2.28
  - cuda-cudart-dev=@CUDA@
  - cuda-nvcc-impl=@CUDA@
  - ccache
  - cmake
  - ninja
  # Compiled or linked into the wheel. Later builds of libsodium have no static library.
  - asio
  - cli11
  - libsodium=1.0.18
  - nlohmann_json
  - spdlog
  - xxhash
  - zstd-static
  # Only compiled against
  - openmpi=5
  - ucx
  # Packaging
  - auditwheel
  - patchelf
  - pip
  - pybind11
  - python=@PYTHON@
  - scikit-build-core
  - uv
  - wheel
