/* CRC-32C, for the scanner and the preloaded reader. Call `start_crc` once, before `crc32c`. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t load32(const uint8_t *p) {
    return p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
}

INLINE uint64_t load64(const uint8_t *p) { return load32(p) | (uint64_t)load32(p + 4) << 32; }

/* Each `update` function works on the raw register, with no inversion before or after. */

enum { LANE = 256 };

static uint32_t slices[8][256];     /* the effect of a byte that has 0 to 7 more after it */
static uint32_t lane_shift[4][256]; /* the effect of LANE zero bytes on each register byte */

static uint32_t update_portable(uint32_t crc, const uint8_t *p, size_t n) {
    for (; n >= 8; p += 8, n -= 8) {
        uint64_t word = load64(p) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= slices[7 - i][(uint8_t)(word >> 8 * i)];
    }
    while (n--) crc = slices[0][(uint8_t)(crc ^ *p++)] ^ crc >> 8;
    return crc;
}

static void fill_tables(void) {
    static const uint8_t zeros[LANE];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            slices[slice][byte] = crc;
        }
    }
    for (int i = 0; i < 4; i++)
        for (uint32_t byte = 1; byte < 256; byte++) {
            uint32_t rest = byte & (byte - 1); /* the effects of a byte's bits add up */
            lane_shift[i][byte] = rest ? lane_shift[i][rest] ^ lane_shift[i][byte ^ rest]
                                       : update_portable(byte << 8 * i, zeros, LANE);
        }
}

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE "sse4.2"
#define HARDWARE_TARGET __attribute__((target("sse4.2")))
#define HARDWARE_PRESENT (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#define STEP8(crc, word) _mm_crc32_u64(crc, word)
#define STEP1(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HARDWARE "armv8"
#define HARDWARE_PRESENT (getauxval(AT_HWCAP) & HWCAP_CRC32)
#ifdef __clang__
#define HARDWARE_TARGET __attribute__((target("crc")))
#define STEP8(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#define HARDWARE_TARGET __attribute__((target("+crc")))
#define STEP8(crc, word) __builtin_aarch64_crc32cx((uint32_t)(crc), word)
#define STEP1(crc, byte) __builtin_aarch64_crc32cb((uint32_t)(crc), byte)
#endif
#endif

#ifdef HARDWARE
INLINE uint32_t past_lane(uint64_t crc) {
    return lane_shift[0][(uint8_t)crc] ^ lane_shift[1][(uint8_t)(crc >> 8)] ^
           lane_shift[2][(uint8_t)(crc >> 16)] ^ lane_shift[3][(uint8_t)(crc >> 24)];
}

/* The instruction takes three cycles but can start every cycle, so three lanes run abreast. */
HARDWARE_TARGET static uint32_t update_hardware(uint32_t start, const uint8_t *p, size_t n) {
    uint64_t crc = start;
    for (; n >= 3 * LANE; p += 3 * LANE, n -= 3 * LANE) {
        uint64_t first = 0, second = 0, third = 0;
        for (size_t i = 0; i < LANE; i += 8) {
            first = STEP8(first, load64(p + i));
            second = STEP8(second, load64(p + LANE + i));
            third = STEP8(third, load64(p + 2 * LANE + i));
        }
        crc = past_lane(past_lane(past_lane(crc) ^ first) ^ second) ^ third;
    }
    if (n < 8) {
        while (n--) crc = STEP1(crc, *p++);
        return (uint32_t)crc;
    }
    /* The odd bytes go first, as one word with leading zeros: a loop over them would mispredict. */
    size_t odd_bits = n % 8 * 8;
    crc = STEP8(0, (load64(p) ^ crc) << 1 << (63 - odd_bits)) ^ crc >> odd_bits;
    for (p += n % 8; n >= 8; p += 8, n -= 8) crc = STEP8(crc, load64(p));
    return (uint32_t)crc;
}
#endif

#if defined(__x86_64__) && __has_include(<vpclmulqdqintrin.h>)
#include <immintrin.h>
#define WIDE "avx512"
#define WIDE_TARGET __attribute__((target("avx512f,vpclmulqdq,sse4.2")))
#define WIDE_PRESENT (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))

enum { VECTOR = 64, ROUND = 4 * VECTOR };

/* For a step of so many bytes: what the two halves of 16 bytes are multiplied by, to become bytes
 * that have the same effect from that much further on. */
static uint64_t past_vector[2], past_round[2];

static void fill_factors(uint64_t factors[2], size_t step) {
    static const uint8_t zeros[ROUND];
    factors[0] = update_portable(1, zeros, step); /* a register of 1 stands for x to the 31st */
    factors[1] = update_portable(1, zeros, step - 8);
}

WIDE_TARGET INLINE __m512i folded(__m512i sum, const uint64_t factors[2], __m512i next) {
    __m512i by = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)factors));
    __m512i low = _mm512_clmulepi64_epi128(sum, by, 0x00);
    return _mm512_ternarylogic_epi64(low, _mm512_clmulepi64_epi128(sum, by, 0x11), next, 0x96);
}

/* Carry-less multiplication folds all the whole vectors into one, which has the same CRC. */
WIDE_TARGET static uint32_t update_wide(uint32_t crc, const uint8_t *p, size_t n) {
    if (n < ROUND) return update_hardware(crc, p, n);
    __m512i sums[4];
    for (int i = 0; i < 4; i++) sums[i] = _mm512_loadu_si512(p + i * VECTOR);
    sums[0] ^= _mm512_maskz_set1_epi32(1, (int)crc);
    for (p += ROUND, n -= ROUND; n >= ROUND; p += ROUND, n -= ROUND)
        for (int i = 0; i < 4; i++)
            sums[i] = folded(sums[i], past_round, _mm512_loadu_si512(p + i * VECTOR));
    __m512i sum = sums[0];
    for (int i = 1; i < 4; i++) sum = folded(sum, past_vector, sums[i]);
    for (; n >= VECTOR; p += VECTOR, n -= VECTOR)
        sum = folded(sum, past_vector, _mm512_loadu_si512(p));
    uint64_t words[VECTOR / 8], rest = 0;
    _mm512_storeu_si512(words, sum);
    _mm256_zeroupper(); /* or the caller's older vector code may be slow */
    for (int i = 0; i < VECTOR / 8; i++) rest = STEP8(rest, words[i]);
    return update_hardware((uint32_t)rest, p, n);
}
#endif

static uint32_t (*update)(uint32_t, const uint8_t *, size_t) = update_portable;

INLINE uint32_t crc32c(const uint8_t *p, size_t n) { return ~update(~0u, p, n); }

/* The form in which a record has its CRCs. */
INLINE uint32_t masked(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xA282EAD8u; }

/* Returns the name of the engine that it has chosen. */
static const char *start_crc(void) {
    fill_tables();
#ifdef HARDWARE
    const char *mode = getenv("CRC32C_SW_MODE"); /* the crc32c package's switch, and one for tests */
    if (HARDWARE_PRESENT && !(mode && !strcmp(mode, "force"))) {
#ifdef WIDE
        if (WIDE_PRESENT && !(mode && !strcmp(mode, "narrow"))) {
            fill_factors(past_vector, VECTOR), fill_factors(past_round, ROUND);
            update = update_wide;
            return WIDE;
        }
#endif
        update = update_hardware;
        return HARDWARE;
    }
#endif
    return "software";
}
