weightcast_add_room(layout
  SOURCES ascend.cpp checks.cpp flashinfer.cpp fp8.cpp int4.cpp layout.cpp matrices.cpp rule.cpp
          shard.cpp
  ROOMS plan
  USES torch)
