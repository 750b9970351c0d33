// The twin has no Matmul API. A mixed kernel includes this for the code that CANN generates around it.
#pragma once

#include "kernel_operator.h"
