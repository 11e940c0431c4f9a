pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-pull)

afdlink_layer(server agenda.cc briefing.cc feed.cc gauge.cc link.cc links.cc local_rank.cc metrics.cc mirror.cc
              monitor/monitor.cc monitor/rank_history.cc monitor/verdict.cc monitor/waits.cc poller.cc
              poller_threads.cc probe.cc roster.cc route.cc scheduler_client.cc server.cc trials.cc wiring.cc)
target_link_libraries(afdlink_server PUBLIC afdlink::proto afdlink::transport PRIVATE spdlog::spdlog PkgConfig::prometheus)
