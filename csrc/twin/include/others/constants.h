// Constants of the vendor's headers that kernels use.
#pragma once

#include <cstdint>

namespace AscendC {

constexpr uint16_t ONE_BLK_SIZE = 32;
constexpr int32_t ONE_REPEAT_BYTE_SIZE = 256, BLOCK_CUBE = 16, MAX_REPEAT_TIMES = 255;
constexpr uint32_t ONE_BLK_HALF_NUM = 16, ONE_BLK_FLOAT_NUM = 8;
constexpr uint32_t ONE_REPEAT_HALF_SIZE = 128, ONE_REPEAT_FLOAT_SIZE = 64;
constexpr int32_t DEFAULT_BLK_NUM = 8, DEFAULT_BLK_STRIDE = 1, DEFAULT_C0_SIZE = 32;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8, HALF_DEFAULT_REPEAT_STRIDE = 4;
constexpr uint64_t FULL_MASK = UINT64_MAX;
constexpr uint32_t TOTAL_UB_SIZE = (__NPU_ARCH__ == 2201 ? 192 : 248) * 1024;
#if __NPU_ARCH__ == 3510
constexpr uint32_t VECTOR_REG_WIDTH = 256;
#endif

}  // namespace AscendC
