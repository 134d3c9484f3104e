# The native halves of the tests. tests/support/native.py builds each target when a test needs it.
find_package(Python COMPONENTS Interpreter REQUIRED)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -Wall -Wextra -Wno-unknown-pragmas")
find_path(TENSORRT_10_INCLUDE_DIR tensorrt-10/NvInferRuntime.h)

function(add_driver name headers)
  add_library(${name} SHARED ${PROJECT_SOURCE_DIR}/tests/plugin_driver/driver.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${headers} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(${name} PRIVATE ${ARGN} ${CMAKE_DL_LIBS})
endfunction()

if(TENSORRT_INCLUDE_DIR)
  add_driver(driver_cuda ${TENSORRT_INCLUDE_DIR} ${OPGRAFT_CUDART} pthread rt)
endif()

function(add_logger name headers)
  add_library(${name} SHARED plugin_driver/logger.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${headers} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endfunction()

if(TENSORRT_INCLUDE_DIR AND TENSORRT_10_INCLUDE_DIR)
  add_logger(logger_10 ${TENSORRT_10_INCLUDE_DIR}/tensorrt-10)
  add_logger(logger_11 ${TENSORRT_INCLUDE_DIR})
endif()

add_subdirectory(simulator)

# The core, the CPU kernels and the plugins under the host's sanitizers, on the simulator.
set(sanitizers -fsanitize=address,alignment,bounds,integer-divide-by-zero,shift,signed-integer-overflow)
add_library(sanitizing INTERFACE)
target_include_directories(sanitizing INTERFACE ${PROJECT_SOURCE_DIR}/kernels)
target_include_directories(sanitizing SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(sanitizing INTERFACE OPGRAFT_WITH_CUDA OPGRAFT_ISA=baseline
                           OPGRAFT_CUDA_BUILD="${OPGRAFT_CUDA_BUILD}")
target_compile_options(sanitizing INTERFACE ${sanitizers} -fno-sanitize-recover=all -O0)
target_link_options(sanitizing INTERFACE ${sanitizers})

add_library(sanitized SHARED ${OPGRAFT_CORE_SOURCES} ${OPGRAFT_CPU_SOURCES} ${OPGRAFT_C_API_SOURCES}
            $<TARGET_OBJECTS:cuda_kernels>)
set_target_properties(sanitized PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(sanitized PRIVATE sanitizing)
simulate(sanitized)

if(TENSORRT_INCLUDE_DIR)
  target_sources(sanitized PRIVATE ${OPGRAFT_TRT_SOURCES})
  target_include_directories(sanitized SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
  add_driver(driver ${TENSORRT_INCLUDE_DIR} sanitizing stand_in_cudart)
endif()

# A host built on TensorRT 10's headers drives the same plugins, which also have to compile on them.
if(TENSORRT_INCLUDE_DIR AND TENSORRT_10_INCLUDE_DIR)
  add_driver(driver_10 ${TENSORRT_10_INCLUDE_DIR}/tensorrt-10 sanitizing stand_in_cudart)
  add_library(plugins_10 OBJECT ${OPGRAFT_TRT_SOURCES})
  target_include_directories(plugins_10 SYSTEM PRIVATE ${TENSORRT_10_INCLUDE_DIR}/tensorrt-10)
  target_link_libraries(plugins_10 PRIVATE sanitizing)
  add_dependencies(driver_10 plugins_10)
endif()
