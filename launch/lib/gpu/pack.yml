# What launch/test-gpu --pack takes from conda-forge. GoogleTest, libsodium and zstd are compiled,
# and the pack is refused if one needs a newer libstdc++ than g++ 12 has, or a glibc after 2.28.
name: weightcast-pack
channels:
  - conda-forge
  - nodefaults
dependencies:
  - asio
  - cli11
  - gtest=1.17.0=*_1
  - libsodium
  - nlohmann_json
  - pip
  - python>=3.12
  - spdlog
  - xxhash
  - zstd
