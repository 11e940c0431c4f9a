afdlink_layer(proto block.cc dense.cc exchange_log.cc group.cc messages.cc query.cc socket_channel.cc
              socket_network.cc tensor.cc tls.cc)
target_link_libraries(afdlink_proto PUBLIC afdlink::base PRIVATE nlohmann_json::nlohmann_json PkgConfig::openssl)

# The kernels may see the formats of a block and nothing else of this folder.
add_library(afdlink_layout INTERFACE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/layout/afdlink/proto)
foreach(header header.h layout.h plan.h timing.h)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${header} ${PROJECT_BINARY_DIR}/include/layout/afdlink/proto/${header} SYMBOLIC)
endforeach()
target_include_directories(afdlink_layout INTERFACE ${PROJECT_BINARY_DIR}/include/layout)
