weightcast_add_component(control
  SOURCES close_on_fork.cpp secret.cpp socket.cpp tcp_endpoint.cpp tcp_handshake.cpp tcp_router.cpp
  OPTIMISE -O2
  DEPENDS base
  USES asio::asio sodium::sodium Threads::Threads)
