find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

function(weightcast_add_install_test name timeout test)
  add_test(NAME install.${name}
    COMMAND Python3::Interpreter -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${test})
  set_tests_properties(install.${name}
    PROPERTIES TIMEOUT ${timeout} LABELS slow ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endfunction()

weightcast_add_install_test(cmake 600 test_cmake.py)
foreach(route wheel git)
  foreach(source conda pypi)
    weightcast_add_install_test(pip.${route}.${source} 3600 "test_pip.py::test_route[${source}-${route}]")
    set_property(TEST install.pip.${route}.${source} PROPERTY RUN_SERIAL ON)
  endforeach()
endforeach()
