# CPack runs this first. It works out what has to be asked of the built executable.
set(build ${CPACK_AFDLINK_BINARY_DIR})

execute_process(COMMAND ${build}/bin/afdlink manual OUTPUT_VARIABLE commands OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
configure_file(${CMAKE_CURRENT_LIST_DIR}/afdlink.1.in ${build}/deploy/afdlink.1 @ONLY)
execute_process(COMMAND gzip -9nf ${build}/deploy/afdlink.1 COMMAND_ERROR_IS_FATAL ANY)

# CPack's own scan would take in the GPU back ends, and so make every node install their runtimes.
file(WRITE ${build}/deploy/debian/control "")
execute_process(COMMAND dpkg-shlibdeps -O --warnings=0 ${build}/bin/afdlink ${build}/lib/libafdlink.so
                WORKING_DIRECTORY ${build}/deploy OUTPUT_VARIABLE libraries OUTPUT_STRIP_TRAILING_WHITESPACE
                ERROR_VARIABLE complaints RESULT_VARIABLE status)
if(NOT status EQUAL 0)  # Otherwise it only remarks that they are not installed yet.
  message(FATAL_ERROR "dpkg-shlibdeps failed (${status}): ${complaints}")
endif()
string(REPLACE "shlibs:Depends=" "passwd, " CPACK_DEBIAN_PACKAGE_DEPENDS "${libraries}")
