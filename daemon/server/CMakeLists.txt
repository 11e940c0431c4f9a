afdlink_layer(server briefing.cc feed.cc link.cc links.cc local_rank.cc mirror.cc poller.cc
              poller_thread.cc probe.cc roster.cc scheduler_client.cc server.cc wiring.cc)
target_link_libraries(afdlink_server PUBLIC afdlink::proto afdlink::transport PRIVATE spdlog::spdlog)
