add_library(weightcast SHARED)
add_library(weightcast::weightcast ALIAS weightcast)
target_compile_features(weightcast PUBLIC cxx_std_20)
target_include_directories(weightcast PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(weightcast PUBLIC torch Threads::Threads)
if(WEIGHTCAST_HAS_MPI)
  target_link_libraries(weightcast PUBLIC MPI::MPI_CXX)
  target_compile_definitions(weightcast PUBLIC WEIGHTCAST_HAS_MPI)
endif()

# A room is a folder under src/. It goes into the library, and is also a static library of its own,
# so that its tests build without the rooms that it does not need.
#   ROOMS  the rooms that it may include
#   USES   the outside libraries that it may include
function(weightcast_add_room name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;ROOMS;USES")
  list(TRANSFORM ARG_ROOMS PREPEND weightcast_)
  add_library(weightcast_${name} STATIC ${ARG_SOURCES})
  target_include_directories(weightcast_${name}
    PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(weightcast_${name} PUBLIC ${ARG_ROOMS} PRIVATE ${ARG_USES})
  target_sources(weightcast PRIVATE $<TARGET_OBJECTS:weightcast_${name}>)
  target_link_libraries(weightcast PRIVATE ${ARG_USES})
endfunction()
