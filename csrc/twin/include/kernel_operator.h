// The part of AscendC's basic and register APIs that the twin runs, under the vendor's names and signatures.
//
// Counts and strides are wider than the vendor's. A value whose high bits the device would silently drop
// keeps them here, so that the twin can refuse it.
#pragma once

#include "ascendc/allocator.h"
#include "ascendc/atomics.h"
#include "ascendc/cube.h"
#include "ascendc/data_copy.h"
#include "ascendc/debug.h"
#include "ascendc/gather.h"
#include "ascendc/masks.h"
#include "ascendc/reductions.h"
#include "ascendc/registers.h"
#include "ascendc/selection.h"
#include "ascendc/sync.h"
#include "ascendc/system.h"
#include "ascendc/tensor.h"
#include "ascendc/transpose.h"
#include "ascendc/vector.h"
// What only other people's kernels need.
#include "others/activations.h"
#include "others/constants.h"
#include "others/convolution_load.h"
#include "others/high_level.h"
#include "others/older_calls.h"
#include "others/queues.h"
#if __has_include("catlass/catlass.hpp")
#include "others/catlass.h"
#endif
