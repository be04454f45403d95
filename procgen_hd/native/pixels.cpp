#include "pixels.h"

#include <immintrin.h>

// The engine itself needs AVX, so SSSE3 is always there.
__attribute__((target("ssse3"))) void bgrx_to_rgb(const uint32_t* from, uint8_t* to, std::size_t count) {
    const __m128i order = _mm_setr_epi8(2, 1, 0, 6, 5, 4, 10, 9, 8, 14, 13, 12, -1, -1, -1, -1);
    std::size_t i = 0;
    for (; i + 6 <= count; i += 4)  // each store spills 4 bytes into the next two pixels
        _mm_storeu_si128((__m128i*)(to + 3 * i), _mm_shuffle_epi8(_mm_loadu_si128((const __m128i*)(from + i)), order));
    for (; i < count; i++) to[3 * i] = from[i] >> 16, to[3 * i + 1] = from[i] >> 8, to[3 * i + 2] = from[i];
}
