# The native halves of the tests. tests/support/native.py builds this on demand.
cmake_minimum_required(VERSION 3.25)
project(opgraft_tests LANGUAGES CXX)

include(../cmake/Sources.cmake)
include(../cmake/Headers.cmake)
include(../cmake/Cuda.cmake)
find_tensorrt_headers()
find_path(TENSORRT_10_INCLUDE_DIR tensorrt-10/NvInferRuntime.h)
add_compile_options(-O1 -g1 -Wall -Wextra -Werror -Wno-unknown-pragmas)

function(add_driver name headers)
  add_library(${name} SHARED plugin_driver/driver.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${headers})
  target_link_libraries(${name} PRIVATE ${ARGN} ${CMAKE_DL_LIBS})
endfunction()

if(TENSORRT_INCLUDE_DIR AND CMAKE_CUDA_COMPILER)
  add_driver(driver_cuda "${TENSORRT_INCLUDE_DIR};${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}" ${OPGRAFT_CUDART})
endif()

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

# The emulator's headers come first, in place of CUDA's and of kernels/common/cuda/intrinsics.cuh.
set(sanitizers -fsanitize=address,alignment,bounds,integer-divide-by-zero,shift,signed-integer-overflow)
add_library(emulation INTERFACE)
target_include_directories(emulation INTERFACE emulator/include ${OPGRAFT_ROOT}/kernels)
target_compile_definitions(emulation INTERFACE OPGRAFT_WITH_CUDA OPGRAFT_ISA=baseline OPGRAFT_CUDA_BUILD="emulator")
target_compile_options(emulation INTERFACE ${sanitizers} -fno-sanitize-recover=all -fno-strict-aliasing)
target_link_options(emulation INTERFACE ${sanitizers})

set(cuda_sources ${OPGRAFT_CUDA_SOURCES} emulator/planted.cu)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${OPGRAFT_CORE_SOURCES} ${OPGRAFT_CPU_SOURCES} ${OPGRAFT_C_API_SOURCES}
                            ${OPGRAFT_TRT_SOURCES} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(emulator/fiber.cpp emulator/scheduler.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
add_library(emulated SHARED ${OPGRAFT_CORE_SOURCES} ${OPGRAFT_CPU_SOURCES} ${OPGRAFT_C_API_SOURCES}
            ${cuda_sources} emulator/fiber.cpp emulator/scheduler.cpp)
target_link_libraries(emulated PRIVATE emulation ${CMAKE_DL_LIBS})

if(TENSORRT_INCLUDE_DIR)
  target_sources(emulated PRIVATE ${OPGRAFT_TRT_SOURCES})
  target_include_directories(emulated SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
  add_driver(driver ${TENSORRT_INCLUDE_DIR} emulation)
endif()

# A host built on TensorRT 10's headers drives the same plugins, which also have to compile on them.
if(TENSORRT_INCLUDE_DIR AND TENSORRT_10_INCLUDE_DIR)
  add_driver(driver_10 ${TENSORRT_10_INCLUDE_DIR}/tensorrt-10 emulation)
  add_library(plugins_10 OBJECT ${OPGRAFT_TRT_SOURCES})
  target_include_directories(plugins_10 SYSTEM PRIVATE ${TENSORRT_10_INCLUDE_DIR}/tensorrt-10)
  target_link_libraries(plugins_10 PRIVATE emulation)
endif()
