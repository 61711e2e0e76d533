// Multiplies a few rows by one panel of float16 weights, which are widened in registers.
#include "tile.h"

INLINE void in_format(int vectors, const Strip *strip) { tiles(vectors, FLOAT16, strip); }

void multiply_float16(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
