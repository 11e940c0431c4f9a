add_executable(chaos chaos.cc)
target_include_directories(chaos PRIVATE ..)
target_link_libraries(chaos PRIVATE afdlink::cli)
target_compile_definitions(chaos PRIVATE AFDLINK_EXECUTABLE="$<TARGET_FILE:afdlink>")
add_dependencies(chaos afdlink)
add_test(NAME chaos COMMAND chaos 60 1)

add_library(simulated OBJECT simulated_network.cc simulated_transport.cc simulation.cc)
target_include_directories(simulated PRIVATE ..)
target_link_libraries(simulated PUBLIC afdlink::client afdlink::kernels afdlink::scheduler afdlink::server spdlog::spdlog)
add_executable(simulation)
target_link_libraries(simulation PRIVATE simulated)

if(AFDLINK_SANITIZE)
  add_test(NAME simulation COMMAND simulation 0 200)
  return()
endif()
add_test(NAME simulation COMMAND simulation 0 10000)

add_executable(scale scale.cc)
target_include_directories(scale PRIVATE ..)
target_link_libraries(scale PRIVATE afdlink::cli)
add_dependencies(scale afdlink)
add_test(NAME scale COMMAND scale $<TARGET_FILE:afdlink>)

# The simulation must notice each of these rules missing. It is linked with a copy of one source file in which `text` is
# replaced, and passes if it then finds a wrong result or a stuck exchange.
function(without_rule name file text replacement)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  file(READ ${PROJECT_SOURCE_DIR}/${file} original)
  string(REPLACE "${text}" "${replacement}" mutated "${original}")
  if(mutated STREQUAL original)
    message(FATAL_ERROR "${file} no longer has `${text}`; update the simulation's ${name}")
  endif()
  file(GENERATE OUTPUT ${name}.cc CONTENT "${mutated}")
  add_executable(simulation_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_compile_options(simulation_${name} PRIVATE -w)
  target_link_libraries(simulation_${name} PRIVATE simulated)
  add_test(NAME simulation_${name} COMMAND simulation_${name} 0 10000)
  set_tests_properties(simulation_${name} PROPERTIES TIMEOUT 300 PASS_REGULAR_EXPRESSION "wrong result|stuck exchange")
endfunction()

without_rule(reply_of_any_incarnation client/request.cc "header.sequence != handle_.sequence || header.incarnation != handle_.incarnation"
             "header.sequence != handle_.sequence")
# Routed replies only: a late dense one would keep hold of the block, and the one thread would wait for itself.
without_rule(late_reply_is_written client/inbox.cc "return slot.taken.load() == ticket(taken.header);"
             "return slot.taken.load() == ticket(taken.header) ||
                     (batch.kind == Kind::kRouted && (taken.holds_reply_block || !slot.held.load()));")
without_rule(no_check_after_reading client/request.cc "slot.version() == replies_[ffn].version" "true")
without_rule(old_link_lives_on daemon/server/links.cc "link = links_.erase(link);"
             "new auto(link->paths()); link = links_.erase(link);")
without_rule(stall_goes_unnoticed daemon/server/link.cc "if (path.stalled < patience) return;" "return;")
without_rule(mirror_serves_any_reader client/inbox.cc "(header.ranks & bit(rank_.rank())) != 0" "true")
