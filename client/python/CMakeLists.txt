find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS arrays.cc gpu.cc module.cc)
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(_native PRIVATE afdlink::client)

if(SKBUILD)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_property(TARGET afdlink APPEND PROPERTY INSTALL_RPATH
               $ORIGIN/../lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages/afdlink/lib)
  install(TARGETS _native DESTINATION afdlink)
  # One copy for local_cluster, which cannot count on PATH, and one for the shell.
  install(TARGETS afdlink DESTINATION afdlink/bin)
  install(TARGETS afdlink DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  # The same package, importable from the build tree.
  set(package ${PROJECT_BINARY_DIR}/python/afdlink)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/afdlink afdlink/*.py*)
  foreach(source ${sources})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/afdlink/${source} ${package}/${source} SYMBOLIC)
  endforeach()
endif()
