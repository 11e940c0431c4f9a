add_library(fibers OBJECT emulation/fibers.cc)
target_include_directories(fibers PUBLIC ..)
target_compile_options(fibers PRIVATE -fcf-protection=none)  # A shadow stack would not follow the fibers.

add_custom_target(emulated_modules)
foreach(warp 32 64)
  add_library(afdlink_emulated${warp} MODULE emulation/module.cc)
  target_compile_definitions(afdlink_emulated${warp} PRIVATE AFDLINK_EMULATED_WARP=${warp}
                             AFDLINK_GPU_PLATFORM="gpu/emulation/platform.h")
  target_compile_options(afdlink_emulated${warp} PRIVATE -O1 -fno-strict-aliasing)
  target_link_libraries(afdlink_emulated${warp} PRIVATE fibers afdlink::kernels Threads::Threads)
  set_target_properties(afdlink_emulated${warp} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${AFDLINK_MODULE_DIR})
  add_dependencies(emulated_modules afdlink_emulated${warp})
endforeach()

add_executable(gpu_peer peer.cc)
target_link_libraries(gpu_peer PRIVATE afdlink::cli)

afdlink_test(gpu_test fixture.cc bits_test.cc c_test.cc exchange_test.cc faults_test.cc memory_test.cc reduce_test.cc)
target_link_libraries(gpu_test PRIVATE test_support afdlink::afdlink)
set(back_ends \"emulated32\")
foreach(name cuda hip)
  if(TARGET ${name}_module)
    string(APPEND back_ends ,\"${name}\")
  endif()
endforeach()
target_compile_definitions(gpu_test PRIVATE AFDLINK_GPU_PEER="$<TARGET_FILE:gpu_peer>" AFDLINK_BUILT_BACK_ENDS=${back_ends})
set_tests_properties(gpu_test PROPERTIES COST 1)
add_dependencies(gpu_test emulated_modules gpu_modules gpu_peer)

add_test(NAME gpu_demo COMMAND afdlink demo --device emulated64 --attention 1 --tokens 8 --hidden 1000 --layers 2 --activation swigluoai)
