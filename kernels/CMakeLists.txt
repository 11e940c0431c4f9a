afdlink_layer(kernels cpu/plan.cc cpu/routed.cc cpu/rows.cc)
set_source_files_properties(cpu/rows.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Highway includes it again.
target_link_libraries(afdlink_kernels PUBLIC afdlink_layout PRIVATE hwy::hwy)
if(AFDLINK_SANITIZE)
  target_compile_options(afdlink_kernels PRIVATE -O1)  # Vectors need inlining.
endif()
add_subdirectory(gpu)
