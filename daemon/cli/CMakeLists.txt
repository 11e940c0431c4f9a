# What the commands share with the tests and benchmarks.
afdlink_layer(cli checkup.cc local_cluster.cc process.cc workbench.cc workload.cc)
target_link_libraries(afdlink_cli PUBLIC afdlink::client afdlink::kernels afdlink::transport)

add_executable(afdlink main.cc bench.cc config_file.cc daemon.cc demo.cc demo_ranks.cc doctor.cc drain.cc inline_frames.cc
               inline_listener.cc inline_rank.cc scheduler.cc server.cc service.cc status.cc trace.cc up.cc)
target_compile_definitions(afdlink PRIVATE AFDLINK_VERSION="${PROJECT_VERSION}")
target_link_libraries(afdlink PRIVATE afdlink::cli afdlink::scheduler afdlink::server CLI11::CLI11 spdlog::spdlog
                                      nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus PkgConfig::systemd)
if(NOT SKBUILD)
  install(TARGETS afdlink)
endif()
