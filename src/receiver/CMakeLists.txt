weightcast_add_component(receiver
  SOURCES aliases.cpp description.cpp engine.cpp engine_thread.cpp feed_scratch.cpp feeds.cpp
          gate.cpp host_pages.cpp offload_store.cpp receiver.cpp restored_parameter.cpp
          shadow_buffers.cpp sleep_controller.cpp staging.cpp target.cpp unrounded.cpp
  OPTIMISE -O2
  DEPENDS sender
  USES torch)
