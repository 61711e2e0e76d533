// Multiplies rows by one panel of float32 weights, or one row by int8 ones.
#include "tile.h"

INLINE void in_format(int vectors, const Strip *strip) {
  strip->format == INT8 ? tile(1, vectors, INT8, strip, 0, (Turns){0}) : tiles(vectors, FLOAT32, strip);
}

void multiply_strip(const Strip *strip) { FOR_ITS_WIDTH(in_format, strip); }
