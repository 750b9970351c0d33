// The parts that are sold, by CANN's names. Cores, clocks and L2 are from their platform files:
// hicann/runtime 681ef761, src/platform/platform_config. constants.h explains the other sources.
#pragma once

#include <string_view>

#include "../src/chip.h"

namespace twin::model {

struct Memory {
  double peakTbPerS;
  double sustainedShare;
  bool guessed = false;
};

// The data sheet's peak, and the share that [copy] sustains on the 910B1: 1.49 of 1.8 TB/s.
inline constexpr Memory kA3Memory{1.6, 0.83}, k910B1Memory{1.8, 0.83};

// A 950's peak is the vendor's for the largest part, in proportion to the `ddr_rate` of the platform file.
// [copy] sustains all of the 950PR's. [guess]: the 950DT gets A3's share.
constexpr Memory Of950PR(double ddrRate) { return {1.6 * ddrRate / 31, 1}; }
constexpr Memory Of950DT(double ddrRate) { return {4 * ddrRate / 80, 0.83, true}; }

struct Part {
  // The chip that tiling code sees.
  constexpr Chip AsChip() const {
    Chip chip = family;
    chip.cubeCores = cubeCores;
    chip.vectorCores = 2 * cubeCores;
    chip.l2Bytes = l2MiB * kKiB * kKiB;
    return chip;
  }

  // Parts that differ only in the size of their memory share a row. Spaces separate their names.
  std::string_view names;
  const Chip& family;
  uint32_t cubeCores;
  double megahertz;
  uint64_t l2MiB;
  Memory memory;
};

inline constexpr Part kDefaultA3{
    "Ascend910_9381 Ascend910_9382", kA3, kA3.cubeCores, 1800, kA3.l2Bytes >> 20, kA3Memory};
inline constexpr Part kDefaultA5{
    "Ascend950DT_9581 Ascend950DT_9582", kA5, kA5.cubeCores, 1650, kA5.l2Bytes >> 20, Of950DT(80)};

inline constexpr Part kParts[] = {
    {"Ascend910_9362 Ascend910_9363", kA3, 20, 1500, 168, kA3Memory},
    {"Ascend910_9372", kA3, 20, 1800, 192, kA3Memory},
    kDefaultA3,
    {"Ascend910_9391 Ascend910_9392", kA3, 24, 1850, 192, kA3Memory},

    {"Ascend950DT_9571 Ascend950DT_9572", kA5, 28, 1650, 128, Of950DT(80)},
    {"Ascend950DT_9573 Ascend950DT_9574", kA5, 28, 1650, 112, Of950DT(70)},
    {"Ascend950DT_9575 Ascend950DT_9576", kA5, 28, 1650, 128, Of950DT(61)},
    {"Ascend950DT_9577 Ascend950DT_9578", kA5, 28, 1650, 112, Of950DT(54)},
    kDefaultA5,
    {"Ascend950DT_9583 Ascend950DT_9584", kA5, 32, 1650, 112, Of950DT(70)},
    {"Ascend950DT_9585 Ascend950DT_9586", kA5, 32, 1650, 128, Of950DT(61)},
    {"Ascend950DT_9587 Ascend950DT_9588", kA5, 32, 1650, 112, Of950DT(54)},
    {"Ascend950DT_9591 Ascend950DT_9592 Ascend950DT_95A1 Ascend950DT_95A2", kA5, 36, 1800, 128, Of950DT(80)},
    {"Ascend950DT_9595 Ascend950DT_9596", kA5, 36, 1800, 128, Of950DT(61)},

    {"Ascend950PR_9579", kA5, 28, 1650, 128, Of950PR(31)},
    {"Ascend950PR_957b Ascend950PR_957c", kA5, 28, 1650, 112, Of950PR(27)},
    {"Ascend950PR_957d", kA5, 28, 1650, 96, Of950PR(23)},
    {"Ascend950PR_9589", kA5, 32, 1650, 128, Of950PR(31)},
    {"Ascend950PR_958b", kA5, 32, 1650, 112, Of950PR(27)},
    {"Ascend950PR_9599", kA5, 36, 1800, 128, Of950PR(31)},

    // A2 has A3's core, and most published timings are from it.
    {"Ascend910B1", kA3, 24, 1850, 192, k910B1Memory},
    {"Ascend910B2", kA3, 24, 1800, 192, kA3Memory},
    {"Ascend910B3", kA3, 20, 1800, 192, kA3Memory},
    // As in [tables], which come with its profiles. The platform file has 1500 MHz and 96 MiB.
    {"Ascend910B4", kA3, 20, 1650, 192, kA3Memory},
};

}  // namespace twin::model
