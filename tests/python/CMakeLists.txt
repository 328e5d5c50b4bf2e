add_library(no_dns_preload MODULE)
target_link_libraries(no_dns_preload PRIVATE no_dns)

# Tests the Python package, as python.<name>.
#   SLOW         a plain launch/test leaves it out
#   ENVIRONMENT  it runs in .env-<environment>, which launch/test makes from <environment>/ here.
#                Any further environments are those of the processes that it starts.
#   TIMEOUT      in seconds
function(weightcast_add_python_test name path)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "SLOW" "TIMEOUT" "ENVIRONMENT;ENV;OPTIONS;PROPERTIES")
  set(python ${Python3_EXECUTABLE})
  list(TRANSFORM ARG_ENVIRONMENT PREPEND env- OUTPUT_VARIABLE labels)
  if(ARG_ENVIRONMENT)
    list(GET labels 0 first)
    set(python ${PROJECT_SOURCE_DIR}/.${first}/bin/python)
  endif()
  if(ARG_SLOW OR ARG_ENVIRONMENT)
    list(APPEND labels slow)
  endif()
  list(TRANSFORM ARG_TIMEOUT PREPEND "TIMEOUT;")
  weightcast_add_pytest(python.${name} ${path} PYTHON ${python} ${ARG_TIMEOUT}
    OPTIONS ${ARG_OPTIONS} PROPERTIES ${ARG_PROPERTIES}
    ENV ${ARG_ENV} ${mpi_settings} PYTHONPATH=${PROJECT_BINARY_DIR}/python
      --modify LD_PRELOAD=path_list_append:$<TARGET_FILE:no_dns_preload>)
  set_tests_properties(python.${name} PROPERTIES LABELS "${labels}")
endfunction()

weightcast_add_python_test(adapters adapters)
weightcast_add_python_test(newest_transformers adapters ENVIRONMENT transformers)
weightcast_add_python_test(benchmark benchmark ENVIRONMENT benchmark vllm TIMEOUT 1500)
weightcast_add_python_test(fsdp_example test_fsdp_example.py SLOW)
weightcast_add_python_test(peft peft ENVIRONMENT transformers vllm TIMEOUT 600)
weightcast_add_python_test(deepspeed_and_kimi transformers ENVIRONMENT transformers)
weightcast_add_python_test(package package)
weightcast_add_python_test(guards guards)
weightcast_add_python_test(push push OPTIONS -m "not slow")
weightcast_add_python_test(push_launchers push SLOW OPTIONS -m slow)
weightcast_add_python_test(doctor doctor)
weightcast_add_python_test(tracing tracing)
weightcast_add_python_test(quantisation_libraries formats ENVIRONMENT formats)
weightcast_add_python_test(engines engines TIMEOUT 280)
weightcast_add_python_test(megatron_core megatron ENVIRONMENT megatron TIMEOUT 900)
weightcast_add_python_test(megatron_bridge bridge ENVIRONMENT bridge vllm TIMEOUT 900)
weightcast_add_python_test(sglang_stand_in sglang/stand_in TIMEOUT 280)
# SGLang's schedulers spin while they wait, and would slow down any test beside them.
weightcast_add_python_test(real_sglang sglang/real ENVIRONMENT sglang TIMEOUT 900
  OPTIONS -m "not slow" PROPERTIES PROCESSORS 2)
weightcast_add_python_test(sglang_models sglang/real ENVIRONMENT sglang TIMEOUT 1800
  OPTIONS -m slow PROPERTIES PROCESSORS 2)
weightcast_add_python_test(slime_updates slime ENVIRONMENT sglang megatron TIMEOUT 900
  OPTIONS -m "not slow" PROPERTIES PROCESSORS 2)
weightcast_add_python_test(slime_formats slime ENVIRONMENT sglang megatron TIMEOUT 900
  OPTIONS -m slow PROPERTIES PROCESSORS 2)
weightcast_add_python_test(real_verl verl ENVIRONMENT verl TIMEOUT 900
  OPTIONS -m "not slow" PROPERTIES PROCESSORS 2)
weightcast_add_python_test(verl_standalone verl ENVIRONMENT verl bridge TIMEOUT 900
  OPTIONS -m slow PROPERTIES PROCESSORS 2)
weightcast_add_python_test(real_vllm vllm ENVIRONMENT vllm TIMEOUT 1500 OPTIONS -m "not slow")
weightcast_add_python_test(vllm_models vllm ENVIRONMENT vllm TIMEOUT 1500
  OPTIONS -m slow --ignore=${CMAKE_CURRENT_SOURCE_DIR}/vllm/test_faults.py)
weightcast_add_python_test(vllm_faults vllm/test_faults.py ENVIRONMENT vllm TIMEOUT 1800
  PROPERTIES PROCESSORS 2)
weightcast_add_python_test(real_trl trl/test_trainers.py ENVIRONMENT vllm TIMEOUT 900)
weightcast_add_python_test(sharded_trl trl/test_sharded.py ENVIRONMENT vllm TIMEOUT 1800
  PROPERTIES PROCESSORS 2)

# The GPU's tests. Those that make sense without one also run on the host.
set(full_cache gpu/test_full_cache.py)
set(all_but_full_cache --ignore=${CMAKE_CURRENT_SOURCE_DIR}/${full_cache})
weightcast_add_python_test(gpu_on_host gpu ENV WEIGHTCAST_TEST_DEVICE=cpu
  OPTIONS ${all_but_full_cache} --ignore=${CMAKE_CURRENT_SOURCE_DIR}/gpu/test_cuda.py)
set_tests_properties(python.gpu_on_host python.sglang_stand_in PROPERTIES LABELS thorough)
if(WEIGHTCAST_HAS_CUDA AND WEIGHTCAST_HAS_MPI)
  weightcast_add_python_test(gpu gpu ENV WEIGHTCAST_TEST_DEVICE=cuda OPTIONS ${all_but_full_cache}
    PROPERTIES PROCESSORS 3)
  weightcast_add_python_test(gpu_full_cache ${full_cache} ENV WEIGHTCAST_TEST_DEVICE=cuda
    PROPERTIES RUN_SERIAL ON)
  set_tests_properties(python.gpu python.gpu_full_cache PROPERTIES LABELS "gpu;slow")
  add_dependencies(gpu_tests weightcast_python no_dns_preload)
endif()
