option(JAXCONV_EMULATE_AVX512
       "For tests: build the AVX-512 kernels from ordinary instructions, so that any x86-64 runs them" OFF)

target_sources(
  _native PRIVATE bindings.cc blocking.cc blocking_gradient.cc blocking_int8.cc blocking_winograd.cc
                  channel_sums.cc geometry.cc halo.cc handler.cc int8_layout.cc machine.cc operand.cc
                  partial_sums.cc parts.cc patch.cc pixel_blocks.cc pixel_list.cc plan.cc quads.cc
                  threads.cc)

set(variants baseline)
# Two integers that were stored apart and are loaded as one vector must wait until every earlier
# store has reached the cache, and those of the last tile may be waiting for memory.
set(variant_options ${gcc_style}-ffp-contract=fast ${gcc_style}-fno-tree-slp-vectorize -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  list(APPEND variants avx2 avx512)
  set_property(SOURCE machine.cc TARGET_DIRECTORY _native APPEND PROPERTY COMPILE_DEFINITIONS
               JAXCONV_X86_VARIANTS $<$<BOOL:${JAXCONV_EMULATE_AVX512}>:JAXCONV_EMULATE_AVX512>)
  # Skylake decodes a loop again in each round if one of its jumps crosses 32 bytes, so that a change
  # anywhere else could slow a microkernel down.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries JAXCONV_CAN_ALIGN_JUMPS)
  if(JAXCONV_CAN_ALIGN_JUMPS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND variant_options -Wa,-mbranches-within-32B-boundaries)
  endif()
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows, GCC spills wide vectors to a stack that it has not aligned for them.
    list(APPEND variant_options -Wa,-muse-unaligned-vector-move)
  elseif(CMAKE_CXX_SIMULATE_ID STREQUAL "MSVC")
    # __builtin_cpu_supports needs Clang's own runtime, which Microsoft's linker is not given.
    execute_process(
      COMMAND ${CMAKE_CXX_COMPILER} ${gcc_style}--rtlib=compiler-rt
              ${gcc_style}-print-libgcc-file-name
      OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    file(TO_CMAKE_PATH "${builtins}" builtins)
    target_link_libraries(_native PRIVATE ${builtins})
  endif()
endif()

# No -m options here: kernels/target.h says why.
foreach(variant ${variants})
  string(TOUPPER ${variant} macro)
  add_library(jaxconv_cpu_${variant} OBJECT kernels/variant.cc kernels/int8/multiply.cc)
  target_compile_definitions(jaxconv_cpu_${variant} PRIVATE JAXCONV_VARIANT_${macro})
  target_compile_options(jaxconv_cpu_${variant} PRIVATE ${variant_options})
  target_link_libraries(jaxconv_cpu_${variant} PRIVATE jaxconv_options)
  target_link_libraries(_native PRIVATE jaxconv_cpu_${variant})
endforeach()
if(JAXCONV_EMULATE_AVX512 AND TARGET jaxconv_cpu_avx512)
  target_compile_definitions(jaxconv_cpu_avx512 PRIVATE JAXCONV_EMULATE_AVX512)
endif()
