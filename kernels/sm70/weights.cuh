// The layouts of a weight, as `Packed` in formats.py has them, all with one interface. `Format(stored, i, columns)` is
// row i of a matrix, or of a stack whose matrices follow each other. Of that row:
//   fetch(k)        reads a run: 16 bytes that hold the RUN values from column k on, with their scales. k is a multiple
//                   of RUN. It is an ordinary load: the compiler would move a read-only one past a barrier, too late.
//   unpack(run, j)  gives the j-th eight codes as halves, exactly, less their zero point.
//   factor(run, j)  is what a float32 dot product with those is to be multiplied by. EIGHTS of them share one.
//   decode(run, j)  gives them with the factor applied in float16, for the tensor cores.
//   row_factor()    is what the whole row's sum is still to be multiplied by.
#pragma once
#include "sm70/unpack.cuh"

enum Layout { PLAIN, FP8, INT8, INT4, MXFP4, NVFP4 };
enum ScaleType { NO_SCALES, BFLOAT16, FLOAT16, FLOAT32 };

// A scale is shared by 2 ** group_bits columns of 2 ** block_bits rows.
struct Stored {
  const byte *codes, *scales, *zeros;
  const float* row_scales;
  int group_bits, block_bits, scale_type;
};
#define WEIGHT_PARAMETERS(w)                                                                          \
  const byte *w##_codes, const byte *w##_scales, const byte *w##_zeros, const float *w##_row_scales, \
      int w##_group_bits, int w##_block_bits, int w##_scale_type
#define WEIGHT(w) Stored{w##_codes, w##_scales, w##_zeros, w##_row_scales, w##_group_bits, w##_block_bits, w##_scale_type}

DEVICE unsigned word_of(uint4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }
DEVICE half2 twice(unsigned bits) { return bits * 0x00010001; }

template <class Function> DEVICE uint4 each_word(uint4 x, Function f) { return {f(x.x), f(x.y), f(x.z), f(x.w)}; }
DEVICE uint4 multiply(uint4 x, half2 y) { return each_word(x, [&](half2 pair) { return multiply(pair, y); }); }

template <int BITS> struct Channel {
  static constexpr int RUN = 128 / BITS, EIGHTS = RUN / 8;
  Stored stored;
  const byte* codes;
  int number;
  unsigned first_scale;

  Channel() = default;
  DEVICE Channel(Stored stored, int i, int columns)
      : stored(stored), codes(stored.codes + int64(i) * (columns / RUN * 16)), number(i),
        first_scale(unsigned(i >> stored.block_bits) * ((columns - 1 >> stored.group_bits) + 1)) {}

  DEVICE uint4 fetch_codes(unsigned k) const { return load<uint4>(codes + k * BITS / 8); }
  DEVICE float row_factor() const { return stored.row_scales ? stored.row_scales[number] : 1; }
};

struct Fp16 : Channel<16> {
  using Channel::Channel;
  using Run = uint4;

  DEVICE Run fetch(int k) const { return fetch_codes(k); }
  DEVICE uint4 unpack(Run run, int) const { return run; }
  DEVICE float factor(Run, int) const { return 1; }
  DEVICE uint4 decode(Run run, int) const { return run; }
  DEVICE float row_factor() const { return 1; }
};

// The layouts whose scales are floats of any type, if they have any.
template <int BITS> struct FloatScales : Channel<BITS> {
  using Channel<BITS>::Channel;

  DEVICE unsigned group_at(int k) const { return this->first_scale + (k >> this->stored.group_bits); }

  DEVICE unsigned fetch_scale(int k) const {
    const Stored& stored = this->stored;
    unsigned bits = 0x3F80;
    if (stored.scale_type == FLOAT32) bits = reinterpret_cast<const unsigned*>(stored.scales)[group_at(k)];
    if (stored.scale_type == BFLOAT16 || stored.scale_type == FLOAT16)
      bits = reinterpret_cast<const unsigned short*>(stored.scales)[group_at(k)];
    return bits;
  }

  DEVICE float scale_of(unsigned bits) const {
    int type = this->stored.scale_type;
    return type == FLOAT16 ? to_floats(bits).x : __uint_as_float(bits << (type == FLOAT32 ? 0 : 16));
  }
};

// The NaN codes become numbers.
struct Fp8 : FloatScales<8> {
  using FloatScales::FloatScales;
  struct Run { uint4 codes; unsigned scale; };

  DEVICE Run fetch(int k) const { return {fetch_codes(k), fetch_scale(k)}; }
  DEVICE uint4 unpack(const Run& run, int j) const {
    return each_word(run.codes, [&](unsigned x) {
      return j ? (x & 0x80008000) | (x >> 1 & 0x3F803F80) : (x << 8 & 0x80008000) | (x << 7 & 0x3F803F80);
    });
  }
  DEVICE float factor(const Run& run, int) const { return scale_of(run.scale) * (1 << FP8_SHORTFALL); }
  DEVICE uint4 decode(const Run& run, int j) const { return multiply(unpack(run, j), twice(to_half(factor(run, j)).bits)); }
};

// With a code as the low bits of its mantissa, a half is 1024 + the code.
template <int BITS> struct Integers : FloatScales<BITS> {
  using FloatScales<BITS>::FloatScales;
  struct Run { uint4 codes; unsigned scale, zero; };

  DEVICE Run fetch(int k) const {
    unsigned zero = 1 << BITS - 1;
    if (this->stored.zeros) zero = this->stored.zeros[this->group_at(k)];
    return {this->fetch_codes(k), this->fetch_scale(k), zero};
  }
  DEVICE uint4 unpack(const Run& run, int j) const {
    half2 offset = twice(run.zero | 0x6400);
    return each_word(run.codes, [&](unsigned x) {
      return subtract(mask_and_set(x >> BITS * j, twice((1 << BITS) - 1), twice(0x6400)), offset);
    });
  }
  DEVICE float factor(const Run& run, int) const { return this->scale_of(run.scale); }
  DEVICE uint4 decode(const Run& run, int j) const { return multiply(unpack(run, j), twice(to_half(factor(run, j)).bits)); }
};

// The j-th eight e2m1 codes of a run, each times 2 ** -FP4_SHORTFALL. Fields j and j + 2 share the first shifts.
DEVICE uint4 unpack_e2m1(uint4 codes, int j) {
  return each_word(codes, [&](unsigned x) {
    unsigned signs = j % 2 ? x : x << 4, magnitudes = j % 2 ? x >> 3 : x << 1;
    return select_bits(0x80808080, signs, magnitudes) << (j < 2 ? 8 : 0) & 0x8E008E00;
  });
}

// Exact for scale bytes from 113 to 140. In `decode`, smaller ones give zeros.
struct Mxfp4 : Channel<4> {
  using Channel::Channel;
  struct Run { uint4 codes; int scale; };

  DEVICE Run fetch(int k) const { return {fetch_codes(k), stored.scales[first_scale + (k >> 5)]}; }
  DEVICE uint4 unpack(const Run& run, int j) const { return unpack_e2m1(run.codes, j); }
  DEVICE float factor(const Run& run, int) const { return scale_value(min(run.scale + FP4_SHORTFALL, 255)); }
  DEVICE uint4 decode(const Run& run, int j) const {
    // Two steps, since no one half holds both the shortfall and a large scale.
    half2 restore = twice(15 + FP4_SHORTFALL << 10), scale = twice(min(max(run.scale - 112, 0), 31) << 10);
    return multiply(multiply(unpack(run, j), restore), scale);
  }
};

// A run has two scales. Its values are left 2 ** 7 too small, so that the factor fits a half.
struct Nvfp4 : Channel<4> {
  using Channel::Channel;
  static constexpr int EIGHTS = 2, SHORTFALL = 7;
  struct Run { uint4 codes; unsigned scales; };

  DEVICE Run fetch(int k) const { return {fetch_codes(k), load<unsigned short>(stored.scales + (first_scale + (k >> 4)))}; }
  DEVICE uint4 unpack(const Run& run, int j) const { return unpack_e2m1(run.codes, j); }
  DEVICE half2 factors(const Run& run, int j) const {
    half2 scale = twice((j < 2 ? run.scales << 7 : run.scales >> 1) & 0x3F80);
    return multiply(scale, twice(15 + FP4_SHORTFALL + FP8_SHORTFALL - SHORTFALL << 10));
  }
  DEVICE float factor(const Run& run, int j) const { return to_floats(factors(run, j)).x; }
  DEVICE uint4 decode(const Run& run, int j) const { return multiply(unpack(run, j), factors(run, j)); }
  DEVICE float row_factor() const { return Channel::row_factor() * (1 << SHORTFALL); }
};

template <int WHICH> struct FormatOf { using Type = Fp16; };
template <> struct FormatOf<FP8> { using Type = Fp8; };
template <> struct FormatOf<INT8> { using Type = Integers<8>; };
template <> struct FormatOf<INT4> { using Type = Integers<4>; };
template <> struct FormatOf<MXFP4> { using Type = Mxfp4; };
template <> struct FormatOf<NVFP4> { using Type = Nvfp4; };
