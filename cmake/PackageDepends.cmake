# Run by cpack: makes the .deb depend on what the programs link. CPack's own scan would take in the CUDA module, and
# so tie the package to cuBLAS, which only a worker on a GPU loads.
file(GLOB programs ${CPACK_TEMPORARY_DIRECTORY}${CPACK_PACKAGING_INSTALL_PREFIX}/bin/*)
# dpkg-shlibdeps expects a source package's layout.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
file(MAKE_DIRECTORY ${CPACK_TEMPORARY_DIRECTORY}/DEBIAN)
execute_process(COMMAND dpkg-shlibdeps -O --ignore-missing-info ${programs} # No package owns UCX.
                WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY}
                OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "shlibs:Depends=" "" found "${found}")
string(JOIN ", " CPACK_DEBIAN_PACKAGE_DEPENDS "${found}" ${CPACK_DEBIAN_PACKAGE_DEPENDS})
file(REMOVE_RECURSE ${CPACK_TEMPORARY_DIRECTORY}/DEBIAN)
