# Finds what the build takes from Python packages or from the machine. Sets nanobind_ROOT,
# JAXCONV_XLA_INCLUDE, and either JAXCONV_WHY_NO_CUDA or JAXCONV_CUDA_COMPILER (the arguments that
# name it to kernels.py) and JAXCONV_CUDA_INCLUDE.

# The folders of a Python package, without importing it.
function(python_package_folders package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; s = u.find_spec('${package}'); \
print(*(s.submodule_search_locations if s else []), sep=';', end='')"
    OUTPUT_VARIABLE folders COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\\" "/" folders "${folders}")
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

# pip puts the build's requirements into a new folder for each install. Copies that keep their
# paths and dates let one install reuse the objects of the last.
set(copies ${PROJECT_BINARY_DIR}/dependencies)

function(keep_copy package part)
  python_package_folders(${package} folder)
  if(NOT folder)
    message(FATAL_ERROR "jaxconv needs ${package} to build: pip install --group build")
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E copy_directory_if_different ${folder}/${part}
            ${copies}/${package}/${part}
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

keep_copy(nanobind .)
set(nanobind_ROOT ${copies}/nanobind/cmake)

keep_copy(jaxlib include/xla/ffi)
set(JAXCONV_XLA_INCLUDE ${copies}/jaxlib/include)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(JAXCONV_WHY_NO_CUDA "the CUDA kernels need Linux")
  return()
elseif(NOT JAXCONV_CUDA)
  set(JAXCONV_WHY_NO_CUDA "the build had JAXCONV_CUDA=OFF. Reinstall jaxconv without that setting")
  return()
endif()

if(JAXCONV_NVCC)
  set(nvccs ${JAXCONV_NVCC})
else()
  python_package_folders(nvidia nvccs)
  list(TRANSFORM nvccs APPEND /cu13/bin/nvcc)
  list(APPEND nvccs nvcc /usr/local/cuda/bin/nvcc)
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_LIST_DIR}/toolchain.py --nvcc ${nvccs} --host
          ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX} $ENV{NVCC_CCBIN} ${CMAKE_CXX_COMPILER}
  OUTPUT_VARIABLE toolchain COMMAND_ERROR_IS_FATAL ANY)

string(JSON why_not ERROR_VARIABLE has_no_reason GET "${toolchain}" why_not)
if(NOT has_no_reason)
  set(JAXCONV_WHY_NO_CUDA "${why_not}")
  message(WARNING "jaxconv is being built WITHOUT ITS GPU KERNELS: ${why_not}.")
  return()
endif()

foreach(key nvcc host include)
  string(JSON ${key} GET "${toolchain}" ${key})
endforeach()
message(STATUS "jaxconv: CUDA compiler ${nvcc}, with ${host}")
set(JAXCONV_CUDA_COMPILER --nvcc ${nvcc} --host ${host})

set(JAXCONV_CUDA_INCLUDE ${copies}/cuda)
foreach(header cuda.h cudaTypedefs.h)
  file(MAKE_DIRECTORY ${JAXCONV_CUDA_INCLUDE})
  file(COPY_FILE ${include}/${header} ${JAXCONV_CUDA_INCLUDE}/${header} ONLY_IF_DIFFERENT)
endforeach()
