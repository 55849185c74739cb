// Found before torch's own, which declares every operator. c10d's headers include that, and need only this much.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>
