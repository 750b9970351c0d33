# The host build: the twin, the operators compiled for it once per chip, and the launcher.
cmake_minimum_required(VERSION 3.22)
project(vllm_ascend_k3 CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
# No fused multiply-add, so that every CPU gives the same bits.
add_compile_options(-Wall -Wextra -Wno-unused-parameter -ffp-contract=off -fno-strict-aliasing)
include_directories(csrc csrc/twin/include)

file(GLOB kernel_folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/csrc csrc/*/op_kernel)
list(TRANSFORM kernel_folders REPLACE "/op_kernel" "" OUTPUT_VARIABLE OPERATORS)
set(A5_ONLY_OPERATORS situ_mx_quant)
list(REMOVE_ITEM OPERATORS ${A5_ONLY_OPERATORS})

file(GLOB twin_sources CONFIGURE_DEPENDS csrc/twin/src/*.cpp csrc/twin/model/*.cpp)
add_library(ascend_twin SHARED ${twin_sources})
target_compile_options(ascend_twin PRIVATE -O3 -fno-math-errno)
target_link_libraries(ascend_twin PRIVATE ${CMAKE_DL_LIBS})

file(GLOB host_sources CONFIGURE_DEPENDS csrc/common/host/*.cpp csrc/*/op_host/*.cpp)
add_library(operator_hosts OBJECT ${host_sources})
target_compile_options(operator_hosts PRIVATE -O1)

foreach(operator ${OPERATORS} ${A5_ONLY_OPERATORS})
  set(entry ${CMAKE_BINARY_DIR}/kernels/${operator}.cpp)
  file(CONFIGURE OUTPUT ${entry} CONTENT
       "#include \"${operator}/op_kernel/${operator}_k3.cpp\"\nTWIN_KERNEL(${operator}_k3);\n")
endforeach()

function(add_operators chip architecture)
  list(TRANSFORM ARGN REPLACE ".+" "${CMAKE_BINARY_DIR}/kernels/\\0.cpp" OUTPUT_VARIABLE kernel_sources)
  add_library(k3_twin_${chip} SHARED ${kernel_sources} $<TARGET_OBJECTS:operator_hosts>)
  target_compile_definitions(k3_twin_${chip} PRIVATE __NPU_ARCH__=${architecture} NO_OVERLAP_IN_MULTI_REPEAT)
  # Line tables let a report name the kernel's lines. A device has no exceptions.
  target_compile_options(k3_twin_${chip} PRIVATE -O1 -g1 -fno-exceptions -ffile-prefix-map=${CMAKE_SOURCE_DIR}/=)
  target_link_libraries(k3_twin_${chip} PRIVATE ascend_twin)
  install(TARGETS k3_twin_${chip} DESTINATION .)
endfunction()
add_operators(a3 2201 ${OPERATORS})
add_operators(a5 3510 ${OPERATORS} ${A5_ONLY_OPERATORS})

# setup.py passes the headers of the Python that runs it.
add_library(launcher MODULE csrc/launcher/launcher.cpp csrc/launcher/submit_twin.cpp)
set_target_properties(launcher PROPERTIES PREFIX "" OUTPUT_NAME _launcher SUFFIX .abi3.so)
target_compile_definitions(launcher PRIVATE Py_LIMITED_API=0x030B0000)
target_compile_options(launcher PRIVATE -O2)
target_include_directories(launcher SYSTEM PRIVATE ${PYTHON_INCLUDE_DIR})
target_link_libraries(launcher PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS ascend_twin launcher DESTINATION .)
# For the operators that users compile themselves.
install(DIRECTORY csrc/twin/include DESTINATION .)
# Other people's code includes these of CANN's headers. Each leads to one of the twin's.
function(forward_headers target)
  foreach(header ${ARGN})
    file(CONFIGURE OUTPUT include/${header} CONTENT "#include \"${target}\"\n")
  endforeach()
endfunction()
forward_headers(twin/numbers.h kernel_tiling/kernel_tiling.h)
forward_headers(others/host.h
  exe_graph/runtime/infer_shape_context.h exe_graph/runtime/shape.h exe_graph/runtime/storage_shape.h
  exe_graph/runtime/tiling_context.h graph/utils/type_utils.h log/log.h platform/platform_infos_def.h
  tiling/tiling_api.h toolchain/slog.h util/math_util.h)
install(DIRECTORY ${CMAKE_BINARY_DIR}/include DESTINATION .)
