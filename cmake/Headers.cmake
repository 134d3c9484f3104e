# Third-party headers: from where users keep them, and failing that into the build folder.
set(OPGRAFT_HEADERS_SCRIPT "${CMAKE_CURRENT_LIST_DIR}/download_headers.py")
option(OPGRAFT_DOWNLOAD_HEADERS "Download the headers that are not found" ON)

function(download_headers package variable)
  if(NOT OPGRAFT_DOWNLOAD_HEADERS)
    return()
  endif()
  find_package(Python COMPONENTS Interpreter REQUIRED)
  set(folder "${CMAKE_BINARY_DIR}/headers/${package}")
  execute_process(COMMAND "${Python_EXECUTABLE}" "${OPGRAFT_HEADERS_SCRIPT}" ${package} "${folder}"
                  TIMEOUT 120 RESULT_VARIABLE failed)
  if(NOT failed)
    set(${variable} "${folder}" CACHE PATH "Downloaded headers" FORCE)
  endif()
endfunction()

function(new_enough_onnxruntime result folder)
  file(STRINGS "${folder}/onnxruntime_c_api.h" line REGEX "^#define ORT_API_VERSION [2-9][0-9]")
  if(NOT line)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(new_enough_tensorrt result folder)
  file(STRINGS "${folder}/NvInferRuntime.h" line REGEX "class IPluginV3OneBuild")
  if(NOT line)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(find_onnxruntime_headers)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h VALIDATOR new_enough_onnxruntime
            HINTS ${ONNXRUNTIME_ROOT} ENV ONNXRUNTIME_ROOT
            PATH_SUFFIXES include onnxruntime include/onnxruntime include/onnxruntime/core/session)
  if(NOT ONNXRUNTIME_INCLUDE_DIR)
    download_headers(onnxruntime ONNXRUNTIME_INCLUDE_DIR)
  endif()
endfunction()

function(find_tensorrt_headers)
  find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h VALIDATOR new_enough_tensorrt
            HINTS ${TENSORRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES include)
  if(NOT TENSORRT_INCLUDE_DIR)
    download_headers(tensorrt TENSORRT_INCLUDE_DIR)
  endif()
endfunction()
