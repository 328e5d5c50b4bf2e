# A script that writes OUTPUT, a source file with a hash of what ranks must have in common: all that
# decides their messages, plans, digests and quantised bytes. Only the names and text of the files
# under ROOT count, so the compiler, torch and the way of installing make no difference.
set(patterns)
foreach(folder include src)
  foreach(extension cpp hpp cu cuh)
    list(APPEND patterns ${folder}/*.${extension})
  endforeach()
endforeach()
# The checkout's own path may hold characters that have a meaning in a pattern.
string(REGEX REPLACE "([][*?])" "[\\1]" literal_root "${ROOT}")
list(TRANSFORM patterns PREPEND "${literal_root}/")
file(GLOB_RECURSE sources RELATIVE "${ROOT}" ${patterns})
list(FILTER sources EXCLUDE REGEX "^src/(checkpoint|cli|model|python)/|(^|/)\\.")
if(NOT sources)
  message(FATAL_ERROR "${ROOT} has no sources to make a build id from.")
endif()

set(summary "")
foreach(source IN LISTS sources)
  file(READ "${ROOT}/${source}" content)
  string(REPLACE "\r" "" content "${content}")  # git may have converted the line endings
  string(SHA256 hash "${content}")
  string(APPEND summary "${source} ${hash}\n")
endforeach()
string(SHA256 hash "${summary}")
string(SUBSTRING ${hash} 0 8 id)

# The build runs this again when any of them changes. A new file counts once another includes it.
set(rule "")
list(TRANSFORM sources PREPEND "${ROOT}/")
foreach(path IN LISTS OUTPUT sources)
  string(REGEX REPLACE "([ #])" "\\\\\\1" path "${path}")
  string(REPLACE "$" "$$" path "${path}")
  if(rule)
    string(APPEND rule " ${path}")
  else()
    set(rule "${path}:")
  endif()
endforeach()
file(WRITE "${OUTPUT}.d" "${rule}\n")

# This leaves the file alone if it is right, so that nothing is compiled again.
file(CONFIGURE OUTPUT "${OUTPUT}" @ONLY CONTENT [[
#include "base/build_id.hpp"

weightcast::BuildId weightcast::build_id() { return 0x@id@; }
]])
