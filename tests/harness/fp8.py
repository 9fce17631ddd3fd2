"""What an engine stores in an fp8 cache, found by search among the numbers that fp8 has."""

import numpy as np

# The bits of the fraction, the exponent's bias, and the code of the largest finite number.
FORMATS = {"float8_e4m3fn": (3, 7, 0x7E), "float8_e5m2": (2, 15, 0x7B)}
NAN = 0x7F


def numbers(dtype):
    """The value of each code from 0 up."""
    bits, bias, largest = FORMATS[dtype]
    exponent, fraction = np.divmod(np.arange(largest + 1), 2**bits)
    return ((exponent > 0) + fraction / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


def store(bits, source, scale, dtype):
    """Return the codes for `bits`, which are numbers of the type `source` as uint16."""
    with np.errstate(all="ignore"):
        if source == "float16":
            wide = bits.view(np.float16).astype(np.float32)
        else:
            wide = (bits.astype(np.uint32) << 16).view(np.float32)
        scaled = wide / np.asarray(scale, np.float32)
        known, size = numbers(dtype), np.abs(scaled).astype(np.float64)
    middles = (known[:-1] + known[1:]) / 2
    low, high = (np.searchsorted(middles, size, side) for side in ("left", "right"))
    code = np.where(low % 2, high, low) | np.signbit(scaled) << 7
    return np.where(np.isnan(scaled), NAN, code).astype(np.uint8)
