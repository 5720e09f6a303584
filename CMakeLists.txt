cmake_minimum_required(VERSION 3.26)
project(jaxconv LANGUAGES CXX)

option(JAXCONV_CUDA "Build the CUDA kernels and the simulator where some nvcc works" ON)
set(JAXCONV_NVCC "" CACHE FILEPATH "The one nvcc to try")

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "jaxconv's CPU kernels use vector extensions that MSVC lacks. Add the "
                      "\"C++ Clang tools\" to Visual Studio, and build with clang-cl.")
endif()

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
if(MSVC) # clang-cl, which takes GCC's options only behind this prefix.
  set(gcc_style /clang:)
endif()
target_compile_options(jaxconv_options INTERFACE ${gcc_style}-Wall -Wextra -Werror=switch
                                                 -Wno-missing-field-initializers)
target_link_libraries(jaxconv_options INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(ffi)
add_subdirectory(ffi/cpu)
if(NOT JAXCONV_WHY_NO_CUDA)
  target_include_directories(jaxconv_options SYSTEM INTERFACE ${JAXCONV_CUDA_INCLUDE})
  add_subdirectory(ffi/cuda)
  add_subdirectory(ffi/simulator)
  include(cmake/fingerprints.cmake)
else()
  message(STATUS "jaxconv: building the CPU kernels only")
endif()
