# Stands in for CANN's CMake functions. Like them, it lists the operators of each unit in a file, compiles a kernel
# for each section of that file under the target `binary`, and installs under packages/. Here g++ compiles the kernels.
set(ASCEND_AUTOGEN_PATH ${CMAKE_BINARY_DIR}/autogen)

function(npu_op_package)
endfunction()

function(npu_op_code_gen)
  cmake_parse_arguments(ARG "" "OUT_DIR;PACKAGE;JOIN_OP_DEF" "SRC;COMPILE_OPTIONS" ${ARGN})
  file(WRITE ${ARG_OUT_DIR}/op_proto.cc "")
  foreach(source ${ARG_SRC})
    file(READ ${source} text)
    cmake_path(GET source STEM name)
    string(REGEX MATCH "\nOP_ADD\\(([A-Za-z0-9]+)" registration "${text}")
    set(type ${CMAKE_MATCH_1})
    file(WRITE ${ARG_OUT_DIR}/aclnn_${name}.cpp "")
    file(WRITE ${ARG_OUT_DIR}/aclnn_${name}.h "#include \"aclnn/acl_meta.h\"\n"
         "aclnnStatus aclnn${type}GetWorkspaceSize(const aclTensor*, uint64_t*, aclOpExecutor**);\n")
    string(REGEX MATCHALL "ascend9[0-9_]+" units "${text}")
    foreach(unit ${units})
      file(APPEND ${ARG_OUT_DIR}/aic-${unit}-ops-info.ini "[${type}]\ninput0.name=x\nopFile.value=${name}\n")
    endforeach()
  endforeach()
endfunction()

function(npu_op_library name type)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE $ENV{ASCEND_HOME_PATH}/include)
endfunction()

function(npu_op_kernel_sources name)
  cmake_parse_arguments(ARG "" "OP_TYPE;KERNEL_DIR;KERNEL_FILE" "" ${ARGN})
  set(source_of_${ARG_OP_TYPE} ${ARG_KERNEL_DIR}/${ARG_KERNEL_FILE} PARENT_SCOPE)
endfunction()

function(npu_op_kernel_options)
endfunction()

function(npu_op_kernel_library name)
  cmake_parse_arguments(ARG "" "SRC_BASE;TILING_LIBRARY" "" ${ARGN})
  add_custom_target(binary)
  foreach(unit ${ASCEND_COMPUTE_UNIT})
    file(STRINGS ${ASCEND_AUTOGEN_PATH}/aic-${unit}-ops-info.ini sections REGEX "^\\[")
    foreach(section ${sections})
      string(REGEX MATCH "[A-Za-z0-9]+" type ${section})
      add_custom_target(${type}_${unit} ${CMAKE_CXX_COMPILER} -D${unit} -c ${ARG_SRC_BASE}/${source_of_${type}}
                                        -o ${type}_${unit}.o)
      add_dependencies(binary ${type}_${unit})
      install(FILES ${CMAKE_BINARY_DIR}/${type}_${unit}.o RENAME ${type}.o
              DESTINATION packages/vendors/vllm_ascend_k3/op_impl/ai_core/tbe/kernel/${unit})
    endforeach()
  endforeach()
endfunction()

function(npu_op_package_add)
endfunction()
