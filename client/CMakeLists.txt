afdlink_layer(client arguments.cc attachment.cc attention.cc background.cc batch.cc ffn.cc inbox.cc
              rank.cc request.cc rows.cc stage_log.cc summer.cc view.cc
              gpu/attention.cc gpu/context.cc gpu/ffn.cc gpu/mapper.cc gpu/module.cc gpu/outbox.cc)
target_link_libraries(afdlink_client PUBLIC afdlink::proto PRIVATE afdlink::kernels ${CMAKE_DL_LIBS})
# An RPATH, unlike a RUNPATH, also counts when a sanitizer calls dlopen on our behalf.
target_link_options(afdlink_client INTERFACE "LINKER:--disable-new-dtags")
