# The half that reads untrusted bytes needs no LibTorch, so it can be fuzzed by itself.
weightcast_add_component(checkpoint_files
  SOURCES file.cpp folder.cpp fused_experts.cpp json_walk.cpp safetensors.cpp
  OPTIMISE -O2
  DEPENDS base
  USES nlohmann_json::nlohmann_json xxhash::xxhash)
weightcast_add_component(checkpoint
  SOURCES checkpoint.cpp
  OPTIMISE -O1
  DEPENDS checkpoint_files layout
  USES torch nlohmann_json::nlohmann_json)
