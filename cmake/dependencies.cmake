# Finds what the build takes from Python packages or from the machine.
# Sets nanobind_ROOT, JAXCONV_XLA_INCLUDE, JAXCONV_NVCC and JAXCONV_CUDA_INCLUDE.

# The folders of a Python package, without importing it.
function(python_package_folders package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; s = u.find_spec('${package}'); \
print(*(s.submodule_search_locations if s else []), sep=';', end='')"
    OUTPUT_VARIABLE folders COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

python_package_folders(nanobind nanobind_folder)
set(nanobind_ROOT ${nanobind_folder}/cmake)

python_package_folders(jaxlib jaxlib_folder)
if(NOT jaxlib_folder)
  message(FATAL_ERROR "jaxconv needs jaxlib's FFI headers to build: pip install jaxlib==0.10.2")
endif()
set(JAXCONV_XLA_INCLUDE ${jaxlib_folder}/include)

function(require_release result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(NOT version MATCHES "release ${wanted_release}")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(JAXCONV_CUDA)
  # The machine's compiler comes first, then the one from NVIDIA's PyPI packages. Any 13.0 comes
  # before both, since the kernels are known to fit their registers with it.
  python_package_folders(nvidia nvidia_folders)
  list(TRANSFORM nvidia_folders APPEND /cu13/bin)
  foreach(wanted_release "13[.]0" "13[.]")
    find_program(JAXCONV_NVCC nvcc PATHS ${nvidia_folders} VALIDATOR require_release)
  endforeach()
endif()

if(JAXCONV_CUDA AND JAXCONV_NVCC)
  # nvcc may be a link or a wrapper script, so ask it where its headers are.
  execute_process(COMMAND ${JAXCONV_NVCC} --dryrun -E -x cu /dev/null ERROR_VARIABLE settings)
  string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" includes "${settings}")
  find_path(JAXCONV_CUDA_INCLUDE cudaTypedefs.h HINTS ${CMAKE_MATCH_1} REQUIRED)
  message(STATUS "jaxconv: CUDA compiler ${JAXCONV_NVCC}")
endif()
