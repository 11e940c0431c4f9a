find_package(GTest CONFIG REQUIRED)

function(afdlink_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -Og)  # Tests take longer to optimise than to run.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  if(DEFINED ENV{CI})  # CI is root, and so can run every test.
    set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED)
  endif()
endfunction()

afdlink_test(unit_test unit/base_test.cc unit/channel_test.cc unit/formats_test.cc unit/kernels_test.cc
             unit/membership_test.cc unit/server_test.cc)
target_link_libraries(unit_test PRIVATE afdlink::kernels afdlink::scheduler afdlink::server hwy::hwy)

add_library(test_support OBJECT support/cluster.cc)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC afdlink::cli GTest::gmock)
target_compile_options(test_support PRIVATE -Og)
target_compile_definitions(test_support PUBLIC AFDLINK_EXECUTABLE="$<TARGET_FILE:afdlink>")
add_dependencies(test_support afdlink)

afdlink_test(system_test system/batching_test.cc system/cases_test.cc system/dense_test.cc
             system/hot_path_test.cc system/interleavings_test.cc system/isolation_test.cc
             system/property_test.cc system/reduce_test.cc system/restart_test.cc system/threads_test.cc
             system/workload_test.cc)
target_link_libraries(system_test PRIVATE test_support)
set_tests_properties(system_test PROPERTIES COST 1)  # The long ones start first.

add_subdirectory(faults)
add_subdirectory(rdma)
if(TARGET rails_test)  # Which needs the guest too.
  add_subdirectory(package)
endif()
if(NOT AFDLINK_SANITIZE STREQUAL thread)  # ThreadSanitizer cannot follow the emulation's fibers.
  add_subdirectory(gpu)
endif()
add_test(NAME demo COMMAND afdlink demo --nodes 3 --transport tcp --ffn 3 --tokens 16 --hidden 1000 --layers 5)
