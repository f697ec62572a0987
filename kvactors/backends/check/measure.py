"""The one measure of a device's error, for the self-check and for `kvactors doctor`."""

import numpy as np

from kvactors.kvcache.base import Logits

TOP = 5


def logprob_error(logits: Logits, right: Logits) -> float:
    """Returns the largest difference in log-probability, over all positions and either side's top tokens."""
    both = np.stack([logits, right]).astype(np.float64)
    logprobs = both - np.logaddexp.reduce(both, axis=-1, keepdims=True)
    top = np.concatenate(np.argsort(logprobs, axis=-1)[..., -TOP:], axis=-1)
    return float(np.take_along_axis(np.abs(logprobs[0] - logprobs[1]), top, axis=-1).max())
