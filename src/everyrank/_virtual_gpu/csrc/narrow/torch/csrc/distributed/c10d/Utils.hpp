// Found before torch's own, whose functions call operators. Backend.hpp includes that, and calls none of them.
#pragma once

#include <c10/util/env.h>
#include <c10/util/irange.h>
