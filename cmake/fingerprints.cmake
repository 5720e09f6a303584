# The hashes of the sources go into the extension. They are taken before anything is compiled, so
# a file that is edited during the build leaves the extension stale rather than wrongly fresh.
set(fingerprints ${CMAKE_CURRENT_BINARY_DIR}/fingerprints.cc)
add_custom_target(
  jaxconv_fingerprints
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_LIST_DIR}/fingerprints.py ${fingerprints}
          ${CMAKE_CXX_COMPILER}
  BYPRODUCTS ${fingerprints})
add_dependencies(jaxconv_cuda jaxconv_fingerprints)
target_sources(_native PRIVATE ${fingerprints})
