// Decoding a run of a weight into pairs for the tensor cores, with the same steps and bits as unpacking.py.
#pragma once
#include "cuda/ampere.cuh"
#include "cuda/packed.cuh"

constexpr bool IN_BFLOAT16 = KIND == 2;

DEVICE unsigned power_of_two(int exponent) { return twice(IN_BFLOAT16 ? 127 + exponent << 7 : 15 + exponent << 10); }

// `scale_type` is that of scales which are floats.
template <int layout, int scale_type = NO_SCALES, bool has_zeros = false> struct Format {
  static constexpr bool IS_FP4 = layout == MXFP4 || layout == NVFP4, HAS_ZEROS = has_zeros;
  static constexpr int RUN = layout == PLAIN ? 8 : layout == FP8 || layout == INT8 ? 16 : 32, FIELDS = RUN / 8;
  static constexpr int SCALE_BYTES = IS_FP4 ? 1 : scale_type == FLOAT32 ? 4 : scale_type == NO_SCALES ? 0 : 2;
  // How much too small the decoded values are.
  static constexpr float SHORTFALL = IS_FP4 && IN_BFLOAT16 ? 0x1p32f : layout == NVFP4 ? 0x1p7f : 1;

  // A run's scale and zero point as they are stored. NVFP4 has two scales.
  struct Group {
    unsigned scale = 0, zero;

    Group() = default;
    DEVICE Group(const Stored& w, unsigned at) {
      if (SCALE_BYTES == 4) scale = reinterpret_cast<const unsigned*>(w.scales)[at];
      if (SCALE_BYTES == 2) scale = reinterpret_cast<const unsigned short*>(w.scales)[at];
      if (layout == NVFP4) scale = load<unsigned short>(w.scales + at);
      if (layout == MXFP4) scale = w.scales[at];
      zero = has_zeros ? w.zeros[at] : layout == INT4 ? 8 : 128;
    }
  };

  struct Decoder {
    // A scale with more digits than KIND is applied in two parts, so that only the product is rounded.
    static constexpr bool IN_TWO_PARTS = scale_type == FLOAT32 || (scale_type == FLOAT16 && IN_BFLOAT16);
    unsigned factor, second, minus_offset;  // `second` is the factor's low part, or that of NVFP4's later fields.

    Decoder() = default;
    DEVICE Decoder(Group group) {
      if (layout == MXFP4) {
        factor = twice(IN_BFLOAT16 ? min(group.scale + 126 - 32, 255u) << 7 : max(group.scale, 112u) - 112 << 10);
      } else if (layout == NVFP4) {
        unsigned both = permute_bytes(group.scale, 0, 0x4140) << (IN_BFLOAT16 ? 4 : 7);
        both = IN_BFLOAT16 ? fma_pairs(fma_pairs(both, power_of_two(120)), power_of_two(126 - 32))
                           : fma_pairs(both, power_of_two(15));
        factor = __byte_perm(both, 0, 0x1010), second = __byte_perm(both, 0, 0x3232);
      } else {
        float exact = __uint_as_float(group.scale << (scale_type == BFLOAT16 ? 16 : 0));
        if (scale_type == FLOAT16) exact = to_floats(group.scale).x;
        if (scale_type == NO_SCALES) exact = 1;
        if (layout == FP8) exact *= IN_BFLOAT16 ? 0x1p120f : 0x1p8f;
        bool is_ready = layout != FP8 && scale_type == (IN_BFLOAT16 ? BFLOAT16 : FLOAT16);
        factor = is_ready ? __byte_perm(group.scale, 0, 0x1010) : to_pair(exact, exact);
        second = to_pair(exact - low_value(factor), exact - low_value(factor));
        float from_middle = 128.0f - group.zero;
        minus_offset = layout == INT8 && IN_BFLOAT16 ? to_pair(from_middle, from_middle)
                                                     : twice(group.zero | (IN_BFLOAT16 ? 0xC300 : 0xE400));
      }
    }

    // One field of each half of x as a float: too small by a power of two, or for an integer too large by an offset.
    static DEVICE unsigned place(unsigned x, int field) {
      if (layout == FP8) {
        unsigned widened = permute_bytes(x, 0, field ? 0xB391 : 0xA280);
        return IN_BFLOAT16 ? widened << 4 & 0x87F087F0 : widened << 7 & 0xBF80BF80;
      }
      if (layout == INT4) return mask_and_set(x >> 4 * field, 0x000F000F, IN_BFLOAT16 ? 0x43004300 : 0x64006400);
      if (layout == INT8 && !IN_BFLOAT16) return permute_bytes(x, 0x64, field ? 0x4341 : 0x4240);
      if (layout == INT8) {
        x >>= 8 * field;
        return fma_pairs(mask_and_set(x, 0x007F007F, 0x43004300), power_of_two(0), x & 0x00800080 ^ 0xC380C380);
      }
      return IN_BFLOAT16 ? e2m1_in_bfloat16(x, field) & 0x81C081C0 : e2m1_in_halves(x, field);
    }

    DEVICE unsigned operator()(unsigned x, int field) const {
      if (layout == PLAIN) return x;
      unsigned pair = place(x, field);
      constexpr bool HAS_OFFSET = layout == INT4 || (layout == INT8 && (has_zeros || !IN_BFLOAT16));
      if (HAS_OFFSET) pair = fma_pairs(pair, power_of_two(0), minus_offset);
      if (layout == MXFP4 && !IN_BFLOAT16) pair = fma_pairs(pair, power_of_two(14));
      if (layout == INT8 && scale_type == NO_SCALES) return pair;
      if (IN_TWO_PARTS) return fma_pairs(pair, factor, fma_pairs(pair, second));
      return fma_pairs(pair, layout == NVFP4 && field >= 2 ? second : factor);
    }
  };
};
