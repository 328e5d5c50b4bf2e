weightcast_add_tests(kernels OPTIMISED
  SOURCES copy_test.cpp digest_test.cpp flaws_test.cpp patch_test.cpp
  LINK weightcast_kernels c10)
