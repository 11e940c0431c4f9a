afdlink_layer(base address.cc cpu_claim.cc error.cc event_loop.cc memory.cc paths.cc socket.cc topology.cc
              waiting.cc)
target_include_directories(afdlink_base SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_link_libraries(afdlink_base PUBLIC fmt::fmt Threads::Threads PRIVATE PkgConfig::hwloc)
target_compile_definitions(afdlink_base PRIVATE ASIO_DISABLE_FENCED_BLOCK)  # Each loop has one thread.
