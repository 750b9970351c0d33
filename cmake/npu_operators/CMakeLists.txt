# The custom operator package, by CANN's own CMake functions. build.py configures this project, and lists
# the operators' folders for each unit of ASCEND_COMPUTE_UNIT in OPERATORS_<unit>.
cmake_minimum_required(VERSION 3.22)
project(vllm_ascend_k3_operators)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
get_filename_component(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc ABSOLUTE)
set(package vllm_ascend_k3)

find_package(ASC CONFIG REQUIRED HINTS $ENV{ASCEND_HOME_PATH}/lib64/cmake)
# Only binaries: the kernels' sources would not compile without csrc/common.
npu_op_package(${package} TYPE RUN CONFIG INSTALL_PATH ${CMAKE_BINARY_DIR} ENABLE_SOURCE_PACKAGE False)
include_directories(${csrc})

foreach(unit ${ASCEND_COMPUTE_UNIT})
  list(APPEND operators ${OPERATORS_${unit}})
endforeach()
list(REMOVE_DUPLICATES operators)

list(TRANSFORM operators REPLACE ".+" "${csrc}/\\0/op_host/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB host_sources ${patterns} ${csrc}/common/host/*.cpp)

# CANN finds a kernel by its operator's type in snake case, which is the name of its file.
foreach(operator ${operators})
  file(STRINGS ${csrc}/${operator}/op_host/${operator}_k3.cpp registration REGEX "^OP_ADD\\(")
  if(NOT registration MATCHES "^OP_ADD\\(([A-Za-z0-9]+)")
    message(FATAL_ERROR "${operator}/op_host/${operator}_k3.cpp registers no operator with OP_ADD")
  endif()
  set(type_of_${operator} ${CMAKE_MATCH_1})
endforeach()

# JOIN_OP_DEF builds each operator only for the chips that its definition names.
npu_op_code_gen(SRC ${host_sources} PACKAGE ${package} OUT_DIR ${ASCEND_AUTOGEN_PATH} JOIN_OP_DEF True
                COMPILE_OPTIONS -std=c++17 -I${csrc})
# That wrote each operator's aclnn header and functions. The launcher calls them through an entry.
foreach(operator ${operators})
  set(entry ${CMAKE_BINARY_DIR}/entries/${operator}.cpp)
  file(CONFIGURE OUTPUT ${entry} CONTENT
       "#include \"aclnn_${operator}_k3.h\"\n#include \"launcher/entry.h\"\nK3_ENTRY(${type_of_${operator}});\n")
  list(APPEND aclnn_sources ${ASCEND_AUTOGEN_PATH}/aclnn_${operator}_k3.cpp ${entry})
endforeach()

# CANN compiles a kernel for each section of a unit's file, and cannot build a unit that has none.
foreach(unit ${ASCEND_COMPUTE_UNIT})
  set(ops_info ${ASCEND_AUTOGEN_PATH}/aic-${unit}-ops-info.ini)
  file(TOUCH ${ops_info})
  file(READ ${ops_info} sections)
  foreach(operator ${operators})
    if(NOT operator IN_LIST OPERATORS_${unit})
      string(REGEX REPLACE "\\[${type_of_${operator}}\\]\n([^[\n][^\n]*\n)*" "" sections "${sections}")
    endif()
  endforeach()
  file(WRITE ${ops_info} "${sections}")
  if(sections MATCHES "\\[")
    list(APPEND units ${unit})
  endif()
endforeach()
if(NOT units)
  # An operator for A5 was asked for alone, and for A3.
  add_custom_target(binary)
  return()
endif()
set(ASCEND_COMPUTE_UNIT ${units})

npu_op_library(k3_tiling TILING ${host_sources})
npu_op_library(k3_proto GRAPH ${host_sources} ${ASCEND_AUTOGEN_PATH}/op_proto.cc)
target_link_libraries(k3_tiling PRIVATE unified_dlog)
target_link_libraries(k3_proto PRIVATE unified_dlog)

npu_op_library(k3_opapi ACLNN ${aclnn_sources})
target_include_directories(k3_opapi PRIVATE ${ASCEND_AUTOGEN_PATH})
# The launcher looks up ACL's functions through this library, so it must keep all of its dependencies.
string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--no-as-needed")
# Every package has a libcust_opapi.so. With that soname, ours would be taken for vllm-ascend's once loaded.
target_link_libraries(k3_opapi PRIVATE -Wl,-soname,libvllm_ascend_k3_opapi.so)

foreach(operator ${operators})
  npu_op_kernel_sources(k3_kernels OP_TYPE ${type_of_${operator}} KERNEL_DIR ${operator}/op_kernel
                        KERNEL_FILE ${operator}_k3.cpp)
endforeach()
# The kernels synchronise by themselves, exactly as the twin checks them. It also checks that no repeat
# reads what an earlier one wrote, so A5 needs no memory barrier between repeats.
npu_op_kernel_options(k3_kernels ALL OPTIONS --cce-auto-sync=off -DNO_OVERLAP_IN_MULTI_REPEAT -I${csrc})
npu_op_kernel_library(k3_kernels SRC_BASE ${csrc} TILING_LIBRARY k3_tiling)

npu_op_package_add(${package} LIBRARY k3_tiling k3_proto k3_opapi k3_kernels)
