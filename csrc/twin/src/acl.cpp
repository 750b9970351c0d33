// The C objects of the aclnn API, the error text, and the platform that tiling asks about.
#include "acl/acl.h"

#include <cstdarg>
#include <cstdio>
#include <utility>

#include "platform.h"
#include "tiling/platform/platform_ascendc.h"
#include "twin/executor.h"

namespace {

thread_local std::string errors, lastErrors;

}  // namespace

void twin::LogError(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char text[4096];
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  errors.append(errors.empty() ? "" : "\n").append(text);
}

const char* aclGetRecentErrMsg() {
  lastErrors = std::exchange(errors, "");
  return lastErrors.empty() ? nullptr : lastErrors.c_str();
}

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat, const int64_t*, uint64_t,
                           void* tensorData) {
  const auto type = static_cast<ge::DataType>(dataType);
  CHECK_COND(ge::GetSizeByDataType(type) > 0, nullptr, "the twin has no dtype %d", dataType);
  int64_t dense = 1;
  for (uint64_t axis = viewDimsNum; axis-- > 0; dense *= viewDims[axis]) {
    CHECK_COND(!stride || viewDims[axis] == 1 || stride[axis] == dense, nullptr,
               "a kernel never sees a tensor's strides, so the twin takes only dense ones");
  }
  auto* tensor = new aclTensor;
  for (uint64_t axis = 0; axis < viewDimsNum; ++axis)
    tensor->shape.MutableStorageShape().AppendDim(viewDims[axis]);
  tensor->description.SetDataType(type);
  tensor->data = static_cast<uint8_t*>(tensorData) + offset * ge::GetSizeByDataType(type);
  return tensor;
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return new aclIntArray{{value, value + size}};
}
aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return delete tensor, ACLNN_SUCCESS; }
aclnnStatus aclDestroyIntArray(const aclIntArray* array) { return delete array, ACLNN_SUCCESS; }
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) { return delete executor, ACLNN_SUCCESS; }

namespace platform_ascendc {

SocVersion PlatformAscendC::GetSocVersion() const {
  return platform_->chip.architecture == twin::kA5.architecture ? SocVersion::ASCEND950
                                                                : SocVersion::ASCEND910B;
}
uint32_t PlatformAscendC::GetCoreNumAic() const { return platform_->chip.cubeCores; }
uint32_t PlatformAscendC::GetCoreNumAiv() const { return platform_->chip.vectorCores; }
uint32_t PlatformAscendC::GetLibApiWorkSpaceSize() const { return twin::kSystemWorkspaceBytes; }

void PlatformAscendC::GetCoreMemSize(const CoreMemType& memType, uint64_t& size) const {
  using enum twin::Space;
  constexpr twin::Space kSpaces[] = {kL0A, kL0B, kL0C, kL1, kGm, kUb};
  const twin::Chip& chip = platform_->chip;
  size = memType == CoreMemType::L2 ? chip.l2Bytes : chip.Bytes(kSpaces[static_cast<int>(memType)]);
}

}  // namespace platform_ascendc
