# What `cmake --install` and `cpack` lay out. Folders are not configurable: the programs find each other side by side,
# and the CUDA module and UCX at ../lib/baton.
install(TARGETS baton baton-router baton-prefill baton-decode RUNTIME DESTINATION bin)
install(DIRECTORY deploy/systemd/ DESTINATION lib/systemd/system FILES_MATCHING PATTERN "*.service")
install(DIRECTORY docs/ DESTINATION share/doc/baton)
install(FILES deploy/systemd/baton.env DESTINATION share/doc/baton/examples)
install(FILES deploy/monitoring/alerts.yaml deploy/monitoring/dashboard.json DESTINATION share/baton)

if(BATON_UCX)
  set(installed_ucx ${BATON_UCX})
else()
  set(installed_ucx $ORIGIN/../lib/baton/ucx)
  install(DIRECTORY ${ucx_prefix}/lib ${ucx_prefix}/etc DESTINATION lib/baton/ucx)
  install(FILES ${ucx_prefix}/LICENSE DESTINATION lib/baton/ucx)
endif()
set_target_properties(baton baton-prefill baton-decode PROPERTIES INSTALL_RPATH ${installed_ucx}/lib
                      BUILD_WITH_INSTALL_RPATH ON)

if(TARGET baton-cuda)
  # It looks for cuBLASLt in the toolkit that it was built with, then wherever the loader would.
  cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH toolkit_libraries)
  set_target_properties(baton-cuda PROPERTIES INSTALL_RPATH "${toolkit_libraries}")
  install(TARGETS baton-cuda LIBRARY DESTINATION lib/baton)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "libgcc-s1, libstdc++6")
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT "Local build" CACHE STRING "The Maintainer field of the .deb")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Serves large language models from prefill and decode workers")
set(CPACK_PACKAGE_DESCRIPTION "A router with an OpenAI-compatible API, its workers, and the baton command.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/PackageDepends.cmake)
include(CPack)
