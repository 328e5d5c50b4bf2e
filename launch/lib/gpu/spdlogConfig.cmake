# spdlog as headers alone, for the pack: conda-forge's compiled one needs the libstdc++ of g++ 14.
find_package(Threads REQUIRED)
get_filename_component(spdlog_prefix ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)
add_library(spdlog::spdlog INTERFACE IMPORTED)
set_target_properties(spdlog::spdlog PROPERTIES
  INTERFACE_COMPILE_DEFINITIONS "SPDLOG_FMT_EXTERNAL;FMT_HEADER_ONLY"
  INTERFACE_INCLUDE_DIRECTORIES ${spdlog_prefix}/include
  INTERFACE_LINK_LIBRARIES Threads::Threads)
