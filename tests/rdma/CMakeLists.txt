afdlink_test(transport_test ../unit/transport_test.cc)
target_link_libraries(transport_test PRIVATE afdlink::transport)

if(ibverbs_FOUND AND AFDLINK_VERBS AND NOT AFDLINK_SANITIZE)
  add_test(NAME verbs COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/guest ${CMAKE_CURRENT_SOURCE_DIR}/suite
                              ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
