# Only launch/fuzz builds these, with clang. Every other build lists them for the linters.
add_library(fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cpp)
target_include_directories(fuzzer PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzzer PUBLIC weightcast_base)
target_link_options(fuzzer INTERFACE -fsanitize=fuzzer)
add_custom_target(fuzzers)

function(weightcast_add_fuzzer name)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(${name}_fuzzer PRIVATE fuzzer ${ARGN})
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

weightcast_add_fuzzer(manifests weightcast_plan)
weightcast_add_fuzzer(safetensors weightcast_checkpoint_files)
weightcast_add_fuzzer(folders weightcast_checkpoint_files)
weightcast_add_fuzzer(messages weightcast_commit)
weightcast_add_fuzzer(rendezvous weightcast_membership weightcast_build_id)
weightcast_add_fuzzer(views weightcast_membership)
