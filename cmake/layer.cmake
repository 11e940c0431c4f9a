# afdlink_layer(NAME SOURCE...) makes the current folder a static library, afdlink::NAME.
#
# Its headers are included as "afdlink/<folder>/x.h" through a link that only its dependents have on their include
# path, so including a folder that a target does not link fails to compile.
function(afdlink_layer name)
  add_library(afdlink_${name} STATIC ${ARGN})
  add_library(afdlink::${name} ALIAS afdlink_${name})

  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  set(root ${PROJECT_BINARY_DIR}/include/${name})
  get_filename_component(parent ${root}/afdlink/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/afdlink/${folder} SYMBOLIC)
  target_include_directories(afdlink_${name} PUBLIC ${root})
  target_compile_features(afdlink_${name} PUBLIC cxx_std_20)
endfunction()
