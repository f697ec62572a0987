// What the kernels compute, one number at a time. The tests hold every vector path to these bits.
#pragma once

#include "kernels.h"

namespace kvactors::reference {

#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

void run(const Linear& op);
void run(const Attention& op);

}  // namespace kvactors::reference
