afdlink_layer(scheduler membership.cc scheduler.cc)
target_link_libraries(afdlink_scheduler PUBLIC afdlink::proto PRIVATE spdlog::spdlog)
