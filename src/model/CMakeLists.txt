weightcast_add_component(model
  SOURCES
    adopt.cpp blocks.cpp catalog.cpp config.cpp families.cpp folder.cpp fusion.cpp likeness.cpp
    megatron.cpp model.cpp pattern.cpp rules.cpp scales.cpp scheme.cpp stages.cpp vision.cpp
    vllm.cpp
  OPTIMISE -O2
  DEPENDS base plan
  USES nlohmann_json::nlohmann_json)
