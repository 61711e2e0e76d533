// The intrinsics that vectors.h uses. GCC takes as long to read all of immintrin.h as to compile a kernel, so
// the versions that are known to allow it read only some of its parts.
#pragma once

#if defined(__AVX2__) && !defined(__clang__) && __GNUC__ >= 9 && __GNUC__ <= 15 && \
    !defined(_IMMINTRIN_H_INCLUDED)
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
// These need its types.
#include <avx2intrin.h>
#include <f16cintrin.h>
#ifdef __AVX512F__
#include <avx512fintrin.h>
#endif
#undef _IMMINTRIN_H_INCLUDED
#elif defined(__AVX2__)
#include <immintrin.h>
#endif
