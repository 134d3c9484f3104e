# Stand-ins for CUDA's libraries. It takes CUDA_ROOT, CUDA_MAJOR, WHEELS and Python_EXECUTABLE.
cmake_minimum_required(VERSION 3.25)
project(simulator LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_path(CUDA_INCLUDE cuda.h HINTS "${CUDA_ROOT}/include" REQUIRED)

# The real libraries give only the names of their functions. ONNX Runtime needs the last three.
set(hints "${CUDA_ROOT}/lib" "${CUDA_ROOT}/lib64" "${WHEELS}/cu${CUDA_MAJOR}/lib" "${WHEELS}/cudnn/lib")
find_library(REAL_CUDART libcudart.so.${CUDA_MAJOR} HINTS ${hints} REQUIRED)
find_library(REAL_CUBLAS libcublas.so.${CUDA_MAJOR} HINTS ${hints})
find_library(REAL_CUBLAS_LT libcublasLt.so.${CUDA_MAJOR} HINTS ${hints})
find_library(REAL_CUDNN libcudnn.so.9 HINTS ${hints})

# A library that takes the place of lib<name>.so.<version>. Hosts ask for the symbols that match
# `versioned` by that version, and any other symbol wins over those of libraries loaded later.
function(add_stand_in name version versioned)
  cmake_parse_arguments(PARSE_ARGV 3 given "" "" "SOURCES;STUBS")
  list(FILTER given_STUBS EXCLUDE REGEX "-NOTFOUND$")
  set(stubs ${CMAKE_CURRENT_BINARY_DIR}/${name}_stubs.cpp)
  add_custom_command(OUTPUT ${stubs} DEPENDS stubs.py VERBATIM COMMAND ${Python_EXECUTABLE}
                     ${CMAKE_CURRENT_SOURCE_DIR}/stubs.py ${stubs} ${given_STUBS})
  set_source_files_properties(${stubs} PROPERTIES COMPILE_OPTIONS -O0)
  add_library(stand_in_${name} SHARED ${given_SOURCES} ${stubs})
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
                        CXX_STANDARD 20 CXX_VISIBILITY_PRESET default)
  if(versioned)
    set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
    file(CONFIGURE OUTPUT ${script} CONTENT "lib${name}.so.${version} { global: ${versioned}; local: _Z*; };")
    target_link_options(stand_in_${name} PRIVATE "LINKER:--version-script=${script}")
  endif()
endfunction()

# One library is the runtime, the driver and cuBLAS. The other two stand-ins lead to it.
file(GLOB sources CONFIGURE_DEPENDS interpreter/*.cpp host/*.cpp)
add_stand_in(cudart ${CUDA_MAJOR} "cuda*; __cuda*" SOURCES ${sources}
             STUBS ${REAL_CUDART} ${REAL_CUBLAS} ${REAL_CUBLAS_LT} ${CUDA_INCLUDE}/cuda.h)
target_include_directories(stand_in_cudart PRIVATE .)
target_include_directories(stand_in_cudart SYSTEM PRIVATE ${CUDA_INCLUDE})
target_compile_options(stand_in_cudart PRIVATE -O2 -march=native -fvect-cost-model=dynamic -fwrapv
                       -ffp-contract=off -fno-math-errno -fno-semantic-interposition)
target_link_libraries(stand_in_cudart PRIVATE ${CMAKE_DL_LIBS})
add_stand_in(cuda 1 "")
add_stand_in(cudnn 9 "cudnn*" SOURCES host/handles.cpp STUBS ${REAL_CUDNN})
target_compile_definitions(stand_in_cudnn PRIVATE SIMULATOR_CUDNN)
foreach(name cuda cudnn)
  target_link_libraries(stand_in_${name} PRIVATE "-Wl,--no-as-needed" stand_in_cudart)
endforeach()
