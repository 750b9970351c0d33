#pragma once

#include <cstdint>

namespace fe {
class PlatFormInfos;
}

enum class NpuArch : uint32_t { DAV_2201 = 2201, DAV_3510 = 3510, DAV_5102 = 5102, DAV_RESV = 0xFFFF };

namespace platform_ascendc {

enum class CoreMemType { L0_A, L0_B, L0_C, L1, L2, UB };
// The vendor names an A3 after the A2, whose core it has.
enum class SocVersion {
  ASCEND910B = 1,
  ASCEND310P = 2,
  ASCEND950 = 4,
  ASCEND910_93 = 12,
  RESERVED_VERSION = 99999
};

class __attribute__((visibility("default"))) PlatformAscendC {
 public:
  explicit PlatformAscendC(fe::PlatFormInfos* platformInfo) : platform_(platformInfo) {}

  SocVersion GetSocVersion() const;
  NpuArch GetCurNpuArch() const {
    return GetSocVersion() == SocVersion::ASCEND950 ? NpuArch::DAV_3510 : NpuArch::DAV_2201;
  }
  uint32_t GetCoreNumAic() const;
  uint32_t GetCoreNumAiv() const;
  uint32_t GetLibApiWorkSpaceSize() const;
  void GetCoreMemSize(const CoreMemType& memType, uint64_t& size) const;

 private:
  fe::PlatFormInfos* platform_;
};

}  // namespace platform_ascendc
