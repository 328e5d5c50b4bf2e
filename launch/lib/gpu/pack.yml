# What launch/test-gpu --pack takes from conda-forge. GoogleTest is the only compiled library, and
# the pack is refused if that needs a newer libstdc++ than g++ 12 has.
name: weightcast-pack
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11
  - gtest=1.17.0=*_1
  - nlohmann_json
  - pip
  - python>=3.12
  - spdlog
  - xxhash
