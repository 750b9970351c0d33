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

file(GLOB twin_sources CONFIGURE_DEPENDS csrc/twin/src/*.cpp csrc/twin/model/*.cpp)
add_library(ascend_twin SHARED ${twin_sources})
target_compile_options(ascend_twin PRIVATE -O3 -fno-math-errno)
target_link_libraries(ascend_twin PRIVATE ${CMAKE_DL_LIBS})

file(GLOB host_sources CONFIGURE_DEPENDS csrc/common/host/*.cpp csrc/*/op_host/*.cpp)
add_library(operator_hosts OBJECT ${host_sources})
target_compile_options(operator_hosts PRIVATE -O1)

# The aclnn functions come from the definitions, as they do in CANN's build.
add_executable(op_build csrc/twin/op_build/op_build.cpp $<TARGET_OBJECTS:operator_hosts>)
target_link_libraries(op_build PRIVATE ascend_twin)
add_custom_command(OUTPUT aclnn.cpp COMMAND op_build aclnn.cpp DEPENDS op_build)
add_library(operator_apis OBJECT ${CMAKE_BINARY_DIR}/aclnn.cpp)
target_compile_options(operator_apis PRIVATE -O1)

# Each folder with an op_kernel is an operator. Its definition's AddConfig calls name its chips.
file(GLOB kernel_folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/csrc csrc/*/op_kernel)
list(TRANSFORM kernel_folders REPLACE "/op_kernel" "" OUTPUT_VARIABLE operators)

function(add_operators chip unit architecture)
  add_library(k3_twin_${chip} SHARED $<TARGET_OBJECTS:operator_hosts> $<TARGET_OBJECTS:operator_apis>)
  foreach(operator ${operators})
    set(definition csrc/${operator}/op_host/${operator}_k3.cpp)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${definition})
    file(STRINGS ${definition} names_this_chip REGEX "AddConfig\\(\"${unit}\"")
    if(names_this_chip)
      set(entry ${CMAKE_BINARY_DIR}/kernels/${operator}.cpp)
      file(CONFIGURE OUTPUT ${entry} CONTENT
           "#include \"${operator}/op_kernel/${operator}_k3.cpp\"\nTWIN_KERNEL(${operator}_k3);\n")
      target_sources(k3_twin_${chip} PRIVATE ${entry})
    endif()
  endforeach()
  target_compile_definitions(k3_twin_${chip} PRIVATE __NPU_ARCH__=${architecture} NO_OVERLAP_IN_MULTI_REPEAT)
  # Line tables let a report name the kernel's lines. A device has no exceptions.
  target_compile_options(k3_twin_${chip} PRIVATE -O1 -g1 -fno-exceptions -ffile-prefix-map=${CMAKE_SOURCE_DIR}/=)
  target_link_libraries(k3_twin_${chip} PRIVATE ascend_twin)
  install(TARGETS k3_twin_${chip} DESTINATION .)
endfunction()
add_operators(a3 ascend910_93 2201)
add_operators(a5 ascend950 3510)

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
forward_headers(kernel_operator.h
  basic_api/kernel_basic_intf.h basic_api/kernel_operator_block_sync_intf.h utils/debug/asc_assert.h
  utils/debug/asc_printf.h impl/dav_c220/kernel_operator_reg_others_impl.h)
forward_headers(others/host.h
  base/alog_pub.h base/err_msg.h exe_graph/runtime/infer_datatype_context.h
  exe_graph/runtime/infer_shape_context.h exe_graph/runtime/shape.h exe_graph/runtime/storage_shape.h
  exe_graph/runtime/tiling_context.h exe_graph/runtime/tiling_parse_context.h graph/operator_reg.h graph/types.h
  graph/utils/type_utils.h log/log.h platform/platform_ascendc.h platform/platform_info.h
  platform/platform_infos_def.h platform/soc_spec.h securec.h tiling/tiling_api.h toolchain/slog.h
  util/math_util.h util/shape_util.h)
install(DIRECTORY ${CMAKE_BINARY_DIR}/include DESTINATION .)
