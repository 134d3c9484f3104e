# The target `simulator`: stand-ins for CUDA's libraries, and ours linked against them.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(wheels "${Python_SITEARCH}/nvidia")
set(cuda_headers ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(GET cuda_headers 0 cuda_include)
string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})

# The real libraries give only the names of their functions.
set(hints "${wheels}/cu${cuda_major}/lib" "${wheels}/cudnn/lib" ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
find_library(REAL_CUDART libcudart.so.${cuda_major} HINTS ${hints})
find_library(REAL_CUBLAS libcublas.so.${cuda_major} HINTS ${hints})
find_library(REAL_CUBLAS_LT libcublasLt.so.${cuda_major} HINTS ${hints})
find_library(REAL_CUDNN libcudnn.so.9 HINTS ${hints})
find_program(CUOBJDUMP cuobjdump HINTS "${wheels}/cu${cuda_major}/bin" "${cuda_root}/bin")

# A library that takes the place of lib<name>.so.<version>. Hosts ask for the symbols that match
# `versioned` by that version, and any other symbol wins over those of libraries loaded later.
function(add_stand_in name version versioned)
  cmake_parse_arguments(PARSE_ARGV 3 given "" "" "SOURCES;STUBS")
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
add_stand_in(cudart ${cuda_major} "cuda*; __cuda*" SOURCES ${sources}
             STUBS ${REAL_CUDART} ${REAL_CUBLAS} ${REAL_CUBLAS_LT} ${cuda_include}/cuda.h)
target_include_directories(stand_in_cudart PRIVATE .)
target_include_directories(stand_in_cudart SYSTEM PRIVATE ${cuda_headers})
target_compile_options(stand_in_cudart PRIVATE -O2 -march=native -fvect-cost-model=dynamic -fwrapv
                       -ffp-contract=off -fno-math-errno -fno-semantic-interposition)
target_link_libraries(stand_in_cudart PRIVATE ${CMAKE_DL_LIBS})
add_stand_in(cuda 1 "")
add_stand_in(cudnn 9 "cudnn*" SOURCES host/handles.cpp STUBS ${REAL_CUDNN})
target_compile_definitions(stand_in_cudnn PRIVATE SIMULATOR_CUDNN)
foreach(name cuda cudnn)
  target_link_libraries(stand_in_${name} PRIVATE "-Wl,--no-as-needed" stand_in_cudart)
endforeach()

# Links a library against the simulator, and writes the PTX that is in it beside it.
function(simulate target)
  target_link_libraries(${target} PRIVATE stand_in_cudart ${CMAKE_DL_LIBS})
  add_custom_command(TARGET ${target} POST_BUILD COMMAND ${CUOBJDUMP} -ptx "$<TARGET_FILE:${target}>"
                     > "$<TARGET_FILE:${target}>.ptx")
endfunction()

add_library(planted SHARED planted.cu)
target_include_directories(planted PRIVATE ${PROJECT_SOURCE_DIR}/kernels)
target_compile_options(planted PRIVATE ${OPGRAFT_NVCC_FLAGS})
set_target_properties(planted PROPERTIES CUDA_ARCHITECTURES 90-virtual)
simulate(planted)
add_custom_target(simulator DEPENDS stand_in_cuda stand_in_cudnn planted)

# The shipped libraries have the runtime inside them, so their objects are linked a second time.
foreach(name opgraft opgraft_ort opgraft_trt)
  if(TARGET ${name})
    add_library(simulated_${name} SHARED $<TARGET_OBJECTS:${name}_adapter> ${objects})
    set_target_properties(simulated_${name} PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE CXX
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/_lib)
    target_link_options(simulated_${name} PRIVATE ${link_options})
    simulate(simulated_${name})
    add_dependencies(simulator simulated_${name})
  endif()
endforeach()

if(TENSORRT_INCLUDE_DIR)
  add_driver(driver_simulated ${TENSORRT_INCLUDE_DIR} stand_in_cudart)
  add_dependencies(simulator driver_simulated)
endif()

find_path(CUTE_INCLUDE_DIR cute/layout.hpp HINTS "${Python_SITEARCH}/cutlass_library/source/include")
if(CUTE_INCLUDE_DIR)
  add_executable(cute_maps cute_maps.cpp)
  target_include_directories(cute_maps PRIVATE .)
  target_include_directories(cute_maps SYSTEM PRIVATE ${CUTE_INCLUDE_DIR} ${cuda_headers} ${cuda_include}/cccl)
  target_compile_options(cute_maps PRIVATE -O0)
endif()
