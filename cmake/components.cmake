add_library(weightcast SHARED)
add_library(weightcast::weightcast ALIAS weightcast)
target_compile_features(weightcast PUBLIC cxx_std_20)
target_include_directories(weightcast PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(weightcast PUBLIC torch Threads::Threads)

# Keeps a shared library from exporting the outside libraries that are compiled or linked into it.
# Another package in the same process may hold other versions of them under the same names.
function(weightcast_hide_dependencies target)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/symbols.map)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}" LINKER:--exclude-libs,ALL)
  set_property(TARGET ${target} PROPERTY LINK_DEPENDS ${script})
endfunction()
weightcast_hide_dependencies(weightcast)

# Compiles a target's C++ sources as one unit, because reading the headers again for each file would
# be most of the build. Their private names must therefore differ. CMake leaves out any source that
# has compile options or definitions of its own.
function(weightcast_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # g++ takes an included source for a header, where a member of a private type would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# Compiles a target with a lower level, such as -O1, than the -O3 of a Release build.
function(weightcast_optimise_less target level)
  target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:${level}>)
endfunction()

# A component is a folder under src/. It goes into the library, and is also a static library of its own,
# so that its tests build without the components that it does not need.
#   DEPENDS   the components that it may include
#   USES      the outside libraries that it may include
#   OPTIMISE  -O2 if it works on each bucket but leaves the bytes to others, and -O1 if it only sets
#             up or exchanges a few messages. Without this it has the build type's level.
#   OUTSIDE_LIBRARY  makes only the static library
function(weightcast_add_component name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "OUTSIDE_LIBRARY" "OPTIMISE" "SOURCES;DEPENDS;USES")
  list(TRANSFORM ARG_DEPENDS PREPEND weightcast_)
  add_library(weightcast_${name} STATIC ${ARG_SOURCES})
  weightcast_compile_as_one(weightcast_${name})
  if(ARG_OPTIMISE)
    weightcast_optimise_less(weightcast_${name} ${ARG_OPTIMISE})
  endif()
  target_include_directories(weightcast_${name}
    PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(weightcast_${name} PUBLIC ${ARG_DEPENDS} PRIVATE ${ARG_USES})
  if(NOT ARG_OUTSIDE_LIBRARY)
    target_sources(weightcast PRIVATE $<TARGET_OBJECTS:weightcast_${name}>)
    target_link_libraries(weightcast PRIVATE ${ARG_USES})
  endif()
endfunction()
