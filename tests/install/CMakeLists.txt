weightcast_add_pytest(install.cmake test_cmake.py
  ENV ${mpi_settings} BUILD=${PROJECT_BINARY_DIR} PROPERTIES LABELS slow)

weightcast_add_pytest(install.wheel test_wheel.py
  OPTIONS -o pythonpath=${PROJECT_SOURCE_DIR}/tests/python
  ENV ${mpi_settings} PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 3600 PROPERTIES RUN_SERIAL ON)
set_tests_properties(install.wheel PROPERTIES LABELS "slow;env-bare")

foreach(route wheel git editable)
  foreach(source conda pypi)
    weightcast_add_pytest(install.pip.${route}.${source} "test_pip.py::test_route[${source}-${route}]"
      ENV ${mpi_settings} TIMEOUT 3600 PROPERTIES LABELS slow RUN_SERIAL ON)
  endforeach()
endforeach()
