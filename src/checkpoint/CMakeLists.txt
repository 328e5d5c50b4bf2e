weightcast_add_room(checkpoint
  SOURCES checkpoint.cpp file.cpp folder.cpp fused_experts.cpp json_walk.cpp safetensors.cpp
  ROOMS base layout
  USES torch nlohmann_json::nlohmann_json xxhash::xxhash)
