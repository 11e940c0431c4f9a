afdlink_test(transport_test ../unit/transport_test.cc)
target_link_libraries(transport_test PRIVATE afdlink::transport)

afdlink_test(network_test ../unit/checkup_test.cc ../unit/rail_choice_test.cc ../unit/secret_test.cc)
target_link_libraries(network_test PRIVATE afdlink::cli afdlink::server)

# The conformance suite and the demo on a fabric of tests/support/fabric.h, each behind `launcher`.
function(on_fabric name launcher)
  add_test(NAME transport_${name} COMMAND ${launcher} $<TARGET_FILE:transport_test> --gtest_brief=1)
  set_tests_properties(transport_${name} PROPERTIES ENVIRONMENT AFDLINK_TEST_FABRICS=${name})
  add_test(NAME demo_${name} COMMAND ${launcher} $<TARGET_FILE:afdlink> demo --tokens 32 --layers 2 ${ARGN})
endfunction()

on_fabric(ipv4 ${CMAKE_CURRENT_SOURCE_DIR}/namespaces --transport tcp --netns near far --host 192.0.2.1 192.0.2.2)
on_fabric(ipv6 ${CMAKE_CURRENT_SOURCE_DIR}/namespaces --transport tcp --netns near far --host 2001:db8::1 2001:db8::2)
set(with_ucx 0)
if(AFDLINK_UCX AND ucx_FOUND)
  set(with_ucx 1)
  on_fabric(ucx_tcp "env;UCX_TLS=tcp" --transport ucx --interface lo)
endif()

if(ibverbs_FOUND AND AFDLINK_VERBS AND NOT AFDLINK_SANITIZE)
  add_executable(rails_test rails_test.cc)
  target_compile_options(rails_test PRIVATE -O1)
  target_link_libraries(rails_test PRIVATE test_support GTest::gtest_main)
  add_test(NAME verbs COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/guest env AFDLINK_TEST_UCX=${with_ucx}
                              ${CMAKE_CURRENT_SOURCE_DIR}/suite ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  set_tests_properties(verbs PROPERTIES RUN_SERIAL ON)  # An emulated guest that lacks cores misses its heartbeats.
endif()
