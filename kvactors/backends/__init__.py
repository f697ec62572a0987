"""Running a model on a device, on the native kernels or on OpenVINO, and choosing how."""

import numpy as np
import openvino as ov

from kvactors.backends import signal_stack

# OpenVINO builds its tables of NumPy types on first use, under a C++ lock, and gives up the GIL meanwhile.
# Two threads that both come first deadlock, so the tables are built now, before there is any worker.
ov.Type(ov.Type.f32.to_dtype())
ov.Tensor(np.zeros(1, np.float32))
signal_stack.protect()
