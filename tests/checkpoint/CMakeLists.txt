weightcast_add_tests(checkpoint
  SOURCES folder_test.cpp safetensors_test.cpp tensors_test.cpp
  LINK weightcast_checkpoint torch)
