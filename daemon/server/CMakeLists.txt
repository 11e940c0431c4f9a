afdlink_layer(server feed.cc link.cc links.cc local_rank.cc mirror.cc poller.cc roster.cc server.cc wiring.cc)
target_link_libraries(afdlink_server PUBLIC afdlink::proto afdlink::transport PRIVATE spdlog::spdlog)
