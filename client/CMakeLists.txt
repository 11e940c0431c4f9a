afdlink_layer(client attachment.cc attention.cc background.cc batch.cc ffn.cc inbox.cc rank.cc request.cc view.cc)
target_link_libraries(afdlink_client PUBLIC afdlink::proto PRIVATE afdlink::kernels)
