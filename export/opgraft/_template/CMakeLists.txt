cmake_minimum_required(VERSION 3.25)
project(my_op LANGUAGES CXX)

# The kit is part of the installed opgraft, which an isolated build hides. -E gets past pip's
# isolation. uv builds with another Python, and leaves the active environment's further along PATH.
find_package(Python COMPONENTS Interpreter REQUIRED)
string(REPLACE ":" "/python;" pythons_on_path "$ENV{PATH}/python")
foreach(python "${Python_EXECUTABLE}" "${Python_EXECUTABLE};-E" ${pythons_on_path})
  if(NOT kit)
    execute_process(COMMAND ${python} -c "print(__import__('opgraft').cmake_folder(), end='')"
                    OUTPUT_VARIABLE kit ERROR_QUIET)
  endif()
endforeach()
if(NOT kit)
  message(FATAL_ERROR "Install opgraft first, in the environment that this extension is for, "
                      "and activate that environment.")
endif()
find_package(opgraft CONFIG REQUIRED PATHS "${kit}" NO_DEFAULT_PATH)

# ONNX files and engines store the domain, so choose it before you share any.
opgraft_add_operators(my_op DOMAIN my_op FOLDER kernels)
