weightcast_add_component(membership
  SOURCES admission.cpp compression.cpp join_service.cpp manifests.cpp member_list.cpp seating.cpp
          topology.cpp view.cpp
  OPTIMISE -O2
  DEPENDS plan control
  USES xxhash::xxhash zstd::zstd)
add_subdirectory(rendezvous)
