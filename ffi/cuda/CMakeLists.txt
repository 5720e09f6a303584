set(kernel_tool ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/kernels.py)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)

# One source file for each kernel in the table, and the list of them all.
file(GLOB tables ${PROJECT_SOURCE_DIR}/jaxconv/_core/architectures.*
     ${PROJECT_SOURCE_DIR}/jaxconv/_core/schemes.*)
set(kernel_inputs ${PROJECT_SOURCE_DIR}/cmake/kernels.py ${tables})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_inputs})
execute_process(COMMAND ${kernel_tool} generate ${generated}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

foreach(symbol IN LISTS symbols)
  add_custom_command(
    OUTPUT ${generated}/${symbol}.fatbin
    COMMAND ${kernel_tool} compile ${generated} --symbol ${symbol} ${JAXCONV_CUDA_COMPILER}
    DEPENDS ${generated}/${symbol}.cu ${kernel_inputs}
    DEPFILE ${generated}/${symbol}.d
    COMMENT "Compiling kernel ${symbol}")
  list(APPEND fatbins ${generated}/${symbol}.fatbin)
endforeach()
set_source_files_properties(${generated}/fatbins.cc PROPERTIES OBJECT_DEPENDS "${fatbins}")

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cc)
list(FILTER host_sources EXCLUDE REGEX "/bindings\\.cc$")
add_library(jaxconv_cuda OBJECT ${host_sources} ${generated}/kernel_list.cc ${generated}/fatbins.cc)
target_link_libraries(jaxconv_cuda PRIVATE jaxconv_options)

target_sources(_native PRIVATE bindings.cc)
target_link_libraries(_native PRIVATE jaxconv_cuda)
