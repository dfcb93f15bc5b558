cmake_minimum_required(VERSION 3.21)
project(jax_cudnn_fmha LANGUAGES CXX)

option(FMHA_WERROR "Treat warnings in this project's code as errors" OFF)
set(FMHA_HEADER_ROOT "" CACHE PATH
    "Where the header wheels are unpacked; by default they are sought on Python's path")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

if(FMHA_HEADER_ROOT)
  set(roots "${FMHA_HEADER_ROOT}")
elseif(Python_VERSION VERSION_GREATER_EQUAL 3.15)
  set(roots "${CMAKE_CURRENT_BINARY_DIR}/headers")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/fetch_headers.py" "${roots}"
    COMMAND_ERROR_IS_FATAL ANY)
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
    OUTPUT_VARIABLE roots COMMAND_ERROR_IS_FATAL ANY)
endif()

# BUILD.bazel builds the same sources. Keep its flags in step with these.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_include_directories(_native PRIVATE .)

# The assembler copies these into the extension.
file(GLOB kernels CONFIGURE_DEPENDS cudnn/kernels/*)
set_source_files_properties(cudnn/own_kernels.cc PROPERTIES
  OBJECT_DEPENDS "${kernels}" COMPILE_OPTIONS "-Wa,-I${CMAKE_CURRENT_SOURCE_DIR}")

# Only wheels are searched: a CUDA toolkit on the machine may be of any age.
function(use_wheel_headers header folder)
  find_path(found "${header}" PATHS ${roots} PATH_SUFFIXES "${folder}"
            NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_include_directories(_native SYSTEM PRIVATE "${found}")
endfunction()
use_wheel_headers(cudnn_frontend.h include)
use_wheel_headers(cudnn.h nvidia/cudnn_jit/include)
use_wheel_headers(cuda.h nvidia/cu13/include)
use_wheel_headers(xla/ffi/api/ffi.h jaxlib/include)

target_compile_features(_native PRIVATE cxx_std_17)
target_compile_definitions(_native PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
# The work is on the GPU, and -O1 shortens the time that the frontend's headers take to compile.
target_compile_options(_native PRIVATE -O1 -Wall -Wextra $<$<BOOL:${FMHA_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION jax_cudnn_fmha)
