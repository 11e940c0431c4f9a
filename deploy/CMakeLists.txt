# The Debian package: what `cmake --install` installs, and the component "service", whose paths are fixed.
set(arguments [[--config /etc/afdlink/afdlink.toml --runtime-dir /run/afdlink --secret-file ${CREDENTIALS_DIRECTORY}/secret]])
file(READ common.service.in common)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS common.service.in)

set(service COMPONENT service EXCLUDE_FROM_ALL)
foreach(unit afdlink-scheduler.service afdlink-server.service)
  configure_file(${unit}.in ${unit} @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${unit} DESTINATION lib/systemd/system ${service})
endforeach()
install(FILES afdlink.toml DESTINATION /etc/afdlink ${service})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/afdlink.1.gz DESTINATION share/man/man1 ${service})
install(FILES ../README.md DESTINATION share/doc/afdlink ${service})
install(DIRECTORY ../docs DESTINATION share/doc/afdlink ${service})
install(FILES completion.bash DESTINATION share/bash-completion/completions RENAME afdlink)

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} afdlink ALL / ${PROJECT_BINARY_DIR} afdlink service /)
set(CPACK_MONOLITHIC_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
                                                WORLD_EXECUTE)
set(CPACK_PACKAGE_CONTACT "The afdlink project <afdlink@localhost>" CACHE STRING "The package's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "transport daemon for attention-FFN disaggregation")
set(CPACK_PACKAGE_DESCRIPTION "afdlink moves activations between the attention ranks and the FFN ranks of a
mixture-of-experts model, over shared memory, RDMA verbs, UCX or TCP.
This package has the daemons with their systemd units, the tools, and the
C library with its headers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ibverbs-providers)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libucx0)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm triggers)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_SOURCE_DIR}/before_packing.cmake)
set(CPACK_AFDLINK_BINARY_DIR ${PROJECT_BINARY_DIR})
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
