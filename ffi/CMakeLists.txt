# Not in the top folder, whose objects scikit-build-core deletes before each isolated build.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS module.cc core/call.cc
                    core/fusion.cc core/problem.cc)
target_link_libraries(_native PRIVATE jaxconv_options)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(MINGW) # Python does not look on PATH for the compiler's own libraries.
  target_link_options(_native PRIVATE -static)
endif()
install(TARGETS _native LIBRARY DESTINATION jaxconv)

file(CONFIGURE OUTPUT generated/build_facts.h CONTENT [[
#cmakedefine JAXCONV_WHY_NO_CUDA R"reason(@JAXCONV_WHY_NO_CUDA@)reason"
]] @ONLY)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
