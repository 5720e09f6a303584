file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/bindings\\.cc$")
add_library(jaxconv_simulator OBJECT ${sources})
target_link_libraries(jaxconv_simulator PRIVATE jaxconv_options)
# -O2 compiles in half the time. The simulated kernel decides which operations are fused.
target_compile_options(jaxconv_simulator PRIVATE -O2 -ftree-vectorize -ffp-contract=off)

target_sources(_native PRIVATE bindings.cc)
target_link_libraries(_native PRIVATE jaxconv_simulator)
