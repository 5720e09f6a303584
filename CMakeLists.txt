cmake_minimum_required(VERSION 3.26)
project(jaxconv LANGUAGES CXX)

option(JAXCONV_CUDA "Build the CUDA kernels and the simulator where nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(Threads REQUIRED)
include(cmake/dependencies.cmake)
find_package(nanobind CONFIG REQUIRED)

# What every part compiles with.
add_library(jaxconv_options INTERFACE)
target_include_directories(jaxconv_options INTERFACE ffi)
target_include_directories(jaxconv_options SYSTEM INTERFACE ${JAXCONV_XLA_INCLUDE})
target_compile_options(jaxconv_options INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(jaxconv_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                    ffi/module.cc ffi/call.cc ffi/problem.cc)
target_link_libraries(_native PRIVATE jaxconv_options)
install(TARGETS _native LIBRARY DESTINATION jaxconv)

add_subdirectory(ffi/cpu)
if(JAXCONV_CUDA AND JAXCONV_NVCC)
  target_compile_definitions(_native PRIVATE JAXCONV_WITH_CUDA)
  target_include_directories(jaxconv_options SYSTEM INTERFACE ${JAXCONV_CUDA_INCLUDE})
  add_subdirectory(ffi/cuda)
  add_subdirectory(ffi/simulator)
  include(cmake/fingerprints.cmake)
else()
  message(STATUS "jaxconv: building the CPU kernels only")
endif()
