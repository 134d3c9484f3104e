cmake_minimum_required(VERSION 3.25)
project(opgraft LANGUAGES CXX)

option(OPGRAFT_TESTS "Offer the targets of tests/, which are built only when asked for" OFF)
option(OPGRAFT_TEST_LIBRARIES "Also build the libraries that opgraft.testing needs" ${OPGRAFT_TESTS})

include(cmake/opgraftConfig.cmake)
opgraft_add_operators(opgraft DOMAIN ai.opgraft FOLDER kernels/ops)

# The kit, from which an extension builds its own libraries in the same way.
install(DIRECTORY cmake onnx_ops plugins DESTINATION opgraft/_kit PATTERN __pycache__ EXCLUDE)
install(DIRECTORY kernels/core kernels/common DESTINATION opgraft/_kit/kernels)

if(OPGRAFT_TESTS AND CMAKE_CUDA_COMPILER)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()
