# Writes the list of a package's operators: each `Op describe_<name>()` in the op.cpp of a folder.
function(opgraft_write_registry output package domain)
  set(declarations "")
  set(entries "")
  foreach(source IN LISTS ARGN)
    get_filename_component(path "${source}" DIRECTORY)
    get_filename_component(folder "${path}" NAME)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}")
    file(READ "${source}" text)
    string(REGEX MATCHALL "\nOp[ \t\r\n]+describe_[A-Za-z0-9_]+\\(\\)[ \t\r\n]*{" found "${text}")
    if(NOT found)
      message(FATAL_ERROR "${source} has no line that starts with `Op describe_<name>() {`.")
    endif()
    foreach(definition IN LISTS found)
      string(REGEX MATCH "describe_[A-Za-z0-9_]+" function "${definition}")
      string(APPEND declarations "Op ${function}();\n")
      string(APPEND entries "  ops.emplace_back(${function}()).folder = \"${folder}\";\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT "${output}" @ONLY CONTENT [[
#include "core/registry.h"

namespace opgraft {

const char* const kPackage = "@package@";
const char* const kDomain = "@domain@";

@declarations@
std::vector<Op> describe_operators() {
  std::vector<Op> ops;
@entries@  return ops;
}

}  // namespace opgraft
]])
endfunction()

# Tells each op.cpp which kernels its folder has. See OPGRAFT_KERNELS in core/op.h.
function(opgraft_mark_kernels)
  foreach(source IN LISTS ARGN)
    get_filename_component(path "${source}" DIRECTORY)
    file(GLOB cuda_sources "${path}/*.cu")
    if(EXISTS "${path}/cpu.cpp")
      set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_DEFINITIONS OPGRAFT_FOLDER_HAS_CPU)
    endif()
    if(cuda_sources AND CMAKE_CUDA_COMPILER)
      set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_DEFINITIONS OPGRAFT_FOLDER_HAS_CUDA)
    endif()
  endforeach()
endfunction()
