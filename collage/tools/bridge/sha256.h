// SHA-256, by which a module knows its model. A slim image has no library for it.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include <cstring>
#include <string>

#include "loaded.h"

namespace collage::bridge {

class Sha256 {
 public:
  Sha256() { std::memcpy(state_, roots().square, sizeof state_); }

  // Each part but the last must be whole blocks of 64 bytes.
  void add(const char* data, size_t bytes) {
    compress(data, bytes / 64);
    std::memcpy(rest_, data + bytes / 64 * 64, bytes % 64);
    bytes_ += bytes;
  }

  std::string finish() {
    const size_t blocks = bytes_ % 64 < 56 ? 1 : 2;
    const uint64_t bits = __builtin_bswap64(8 * bytes_);
    rest_[bytes_ % 64] = '\x80';
    std::memcpy(rest_ + 64 * blocks - 8, &bits, 8);
    compress(rest_, blocks);
    char text[65];
    for (int at = 0; at < 8; ++at) std::snprintf(text + 8 * at, 9, "%08x", state_[at]);
    return text;
  }

 private:
  // The first 32 bits of the fractions of the first primes' roots.
  struct Roots {
    uint32_t square[8], cube[64];

    Roots() {
      for (int count = 0, number = 2; count < 64; ++number) {
        int divisor = 2;
        while (number % divisor) ++divisor;
        if (divisor < number) continue;
        if (count < 8) square[count] = root(number, 2);
        cube[count++] = root(number, 3);
      }
    }

    static uint32_t root(__uint128_t prime, int degree) {
      uint64_t found = 0;
      for (uint64_t bit = uint64_t{1} << 36; bit; bit /= 2) {
        const __uint128_t tried = found | bit;
        if (tried * tried * (degree == 3 ? tried : 1) <= prime << 32 * degree) found = tried;
      }
      return found;
    }
  };

  static const Roots& roots() {
    static const Roots known;
    return known;
  }

  void compress(const char* data, size_t blocks) {
    static const bool is_quick = has(kInstructions);
    for (const uint32_t* constants = roots().cube; blocks--; data += 64) is_quick ? quick(data, constants) : plain(data, constants);
  }

  void plain(const char* block, const uint32_t* constants) {
    auto turn = [](uint32_t word, int bits) { return word >> bits | word << (32 - bits); };
    uint32_t w[16];
    std::memcpy(w, block, 64);
    auto [a, b, c, d, e, f, g, h] = state_;
#pragma GCC unroll 64
    for (int at = 0; at < 64; ++at) {
      const uint32_t early = w[(at + 1) % 16], late = w[(at + 14) % 16];
      uint32_t& word = w[at % 16];
      word = at < 16 ? __builtin_bswap32(word)
                     : word + w[(at + 9) % 16] + (turn(early, 7) ^ turn(early, 18) ^ early >> 3) + (turn(late, 17) ^ turn(late, 19) ^ late >> 10);
      const uint32_t first = h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + (g ^ (e & (f ^ g))) + constants[at] + word;
      const uint32_t second = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + ((a & b) | (c & (a | b)));
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    uint32_t* total = state_;
    for (uint32_t word : {a, b, c, d, e, f, g, h}) *total++ += word;
  }

#if defined(__x86_64__)
  static constexpr Feature kInstructions{"sha_ni", 7, 0, 1, 29, 0};

  [[gnu::target("sha,sse4.1")]] void quick(const char* block, const uint32_t* constants) {
    auto at = [](const void* address) { return static_cast<const __m128i*>(address); };
    auto& [a, b, c, d, e, f, g, h] = state_;
    const __m128i swap = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
    __m128i abef = _mm_set_epi32(a, b, e, f), cdgh = _mm_set_epi32(c, d, g, h), w[4];
#pragma GCC unroll 16
    for (int step = 0; step < 16; ++step) {
      __m128i &words = w[step % 4], &last = w[(step + 3) % 4];
      words = step < 4 ? _mm_shuffle_epi8(_mm_loadu_si128(at(block) + step), swap)
                       : _mm_sha256msg2_epu32(
                             _mm_add_epi32(_mm_sha256msg1_epu32(words, w[(step + 1) % 4]), _mm_alignr_epi8(last, w[(step + 2) % 4], 4)), last);
      const __m128i sums = _mm_add_epi32(words, _mm_loadu_si128(at(constants) + step));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(sums, 14));
    }
    a += _mm_extract_epi32(abef, 3), b += _mm_extract_epi32(abef, 2), e += _mm_extract_epi32(abef, 1), f += _mm_extract_epi32(abef, 0);
    c += _mm_extract_epi32(cdgh, 3), d += _mm_extract_epi32(cdgh, 2), g += _mm_extract_epi32(cdgh, 1), h += _mm_extract_epi32(cdgh, 0);
  }
#else
  static constexpr Feature kInstructions{"sha2", 0, 0, 0, 6, 0};

  [[gnu::target("+crypto")]] void quick(const char* block, const uint32_t* constants) {
    uint32x4_t abcd = vld1q_u32(state_), efgh = vld1q_u32(state_ + 4), w[4];
#pragma GCC unroll 16
    for (int step = 0; step < 16; ++step) {
      uint32x4_t& words = w[step % 4];
      words = step < 4 ? vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(reinterpret_cast<const uint8_t*>(block) + 16 * step)))
                       : vsha256su1q_u32(vsha256su0q_u32(words, w[(step + 1) % 4]), w[(step + 2) % 4], w[(step + 3) % 4]);
      const uint32x4_t sums = vaddq_u32(words, vld1q_u32(constants + 4 * step)), before = abcd;
      abcd = vsha256hq_u32(abcd, efgh, sums), efgh = vsha256h2q_u32(efgh, before, sums);
    }
    vst1q_u32(state_, vaddq_u32(abcd, vld1q_u32(state_))), vst1q_u32(state_ + 4, vaddq_u32(efgh, vld1q_u32(state_ + 4)));
  }
#endif

  uint32_t state_[8];
  char rest_[128] = {};
  uint64_t bytes_ = 0;
};

}  // namespace collage::bridge
