# Looks for UCX's headers, as WEIGHTCAST_UCX asks. If WEIGHTCAST_HAS_UCX comes out true, there is a
# target UCX::headers. Nothing links UCX: the transport loads it when a job needs it.

set(WEIGHTCAST_UCX AUTO CACHE STRING "Build the UCX transport: AUTO, ON or OFF")
if(NOT WEIGHTCAST_UCX MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "WEIGHTCAST_UCX is '${WEIGHTCAST_UCX}'; it must be AUTO, ON or OFF")
endif()

set(WEIGHTCAST_HAS_UCX OFF)
if(NOT WEIGHTCAST_UCX STREQUAL OFF)
  find_path(UCX_INCLUDE_DIR ucp/api/ucp_version.h
    HINTS ${UCX_ROOT} ENV UCX_ROOT PATH_SUFFIXES include)
  set(ucx_minor 0)
  if(UCX_INCLUDE_DIR)
    file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h ucx_minor REGEX "define UCP_API_MINOR ")
    string(REGEX MATCH "[0-9]+" ucx_minor "${ucx_minor}")
  endif()
  if(ucx_minor GREATER_EQUAL 13)
    set(WEIGHTCAST_HAS_UCX ON)
  else()
    unset(UCX_INCLUDE_DIR CACHE)  # so that the next run finds a newer one
  endif()
endif()

if(WEIGHTCAST_HAS_UCX)
  add_library(UCX::headers INTERFACE IMPORTED)
  target_include_directories(UCX::headers INTERFACE ${UCX_INCLUDE_DIR})
elseif(WEIGHTCAST_UCX STREQUAL ON)
  message(FATAL_ERROR "WEIGHTCAST_UCX is ON, but the headers of UCX 1.13 or later were not found. "
    "Install libucx-dev, ucx-devel or conda-forge's ucx, or set UCX_ROOT.")
else()
  message(STATUS "weightcast: building without UCX (WEIGHTCAST_UCX is ${WEIGHTCAST_UCX})")
endif()
