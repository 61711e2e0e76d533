// Multiplies a few rows by one panel of bfloat16 weights, which are widened in registers.
#include "tile.h"

INLINE void in_format(int vectors, const Strip *strip) { tiles(vectors, BFLOAT16, strip); }

void multiply_bfloat16(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
