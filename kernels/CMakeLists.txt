afdlink_layer(kernels cpu/routed.cc cpu/rows.cc)
target_link_libraries(afdlink_kernels PUBLIC afdlink_layout PRIVATE hwy::hwy)
add_subdirectory(gpu)
