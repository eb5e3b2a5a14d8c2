// The layouts of a weight, as `Packed` in formats.py has them, all with one interface. `Format(stored, i, columns)` is
// row i of a matrix, or of a stack whose matrices follow each other. Of that row:
//   fetch(k)        reads a run: 16 bytes that hold the RUN values from column k on, with their scales. k is a multiple
//                   of RUN. It is an ordinary load: the compiler would move a read-only one past a barrier, too late.
//   unpack(run, j)  gives the j-th eight codes as halves, exactly, less their zero point.
//   decode(run, j)  gives them times their scale, rounded to halves, for the tensor cores.
//   floats(run, j, i)  gives pair i of them as floats, for a dot product with inputs times `input_scale(j)`.
//                   Integers still have their zero point, which `less_zero` takes out of that dot product.
//   factor(run, j)  is what that dot product is to be multiplied by. EIGHTS of them share one. The sum of all
//                   such products is then multiplied by LAST_FACTOR.
//   row_factor()    is what the whole row's sum is still to be multiplied by.
#pragma once
#include "cuda/packed.cuh"
#include "sm70/unpack.cuh"

DEVICE uint4 multiply(uint4 x, half2 y) { return each_word(x, [&](half2 pair) { return multiply(pair, y); }); }

template <int BITS> struct Channel {
  static constexpr int RUN = 128 / BITS, EIGHTS = RUN / 8;
  static constexpr float LAST_FACTOR = 1;
  static constexpr bool HAS_ZEROS = false;
  Stored stored;
  const byte* codes;
  int number;
  unsigned first_scale;

  Channel() = default;
  DEVICE Channel(Stored stored, int i, int columns)
      : stored(stored), codes(stored.codes + int64(unsigned(i)) * (unsigned(columns) / RUN * 16)), number(i),
        first_scale(unsigned(i >> stored.block_bits) * ((columns - 1 >> stored.group_bits) + 1)) {}

  DEVICE uint4 fetch_codes(unsigned k) const { return load<uint4>(codes + k * BITS / 8); }
  DEVICE void prefetch_run(int) const {}  // Only the integer layouts gain by it.
  static DEVICE float input_scale(int) { return 1; }
  template <class Run> DEVICE float less_zero(const Run&, float dot, float) const { return dot; }
  DEVICE float row_factor() const { return stored.row_scales ? stored.row_scales[number] : 1; }
};

struct Fp16 : Channel<16> {
  using Channel::Channel;
  using Run = uint4;

  DEVICE Run fetch(int k) const { return fetch_codes(k); }
  DEVICE uint4 unpack(Run run, int) const { return run; }
  DEVICE float2 floats(Run run, int, int i) const { return to_floats(word_of(run, i)); }
  DEVICE float factor(Run, int) const { return 1; }
  DEVICE uint4 decode(Run run, int) const { return run; }
  DEVICE float row_factor() const { return 1; }
};

// The layouts whose scales are floats of any type, if they have any.
template <int BITS> struct FloatScales : Channel<BITS> {
  using Channel<BITS>::Channel;

  DEVICE unsigned group_at(int k) const { return this->first_scale + (k >> this->stored.group_bits); }

  DEVICE const byte* scale_at(int k) const {
    return this->stored.scales + (group_at(k) << (this->stored.scale_type == FLOAT32 ? 2 : 1));
  }

  DEVICE unsigned fetch_scale(int k) const {
    const Stored& stored = this->stored;
    bool is_wide = stored.scale_type == FLOAT32;
    const byte* source = scale_at(k);
    unsigned bits = 0x3F80;
    if (stored.scale_type != NO_SCALES) bits = is_wide ? load<unsigned>(source) : load<unsigned short>(source);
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
  DEVICE float2 floats(const Run& run, int j, int i) const { return to_floats(word_of(unpack(run, j), i)); }
  DEVICE float factor(const Run& run, int) const { return scale_of(run.scale) * (1 << FP8_SHORTFALL); }
  DEVICE uint4 decode(const Run& run, int j) const {
    return multiply(unpack(run, j), twice(to_half(factor(run, j)).bits));
  }
};

// With a code as the low bits of its mantissa, a half is 1024 + the code.
template <int BITS> struct Integers : FloatScales<BITS> {
  using FloatScales<BITS>::FloatScales;
  static constexpr bool HAS_ZEROS = true;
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
  DEVICE uint4 decode(const Run& run, int j) const {
    return multiply(unpack(run, j), twice(to_half(this->scale_of(run.scale)).bits));
  }

  DEVICE void prefetch_run(unsigned k) const {
    prefetch(this->codes + k * BITS / 8);
    if (BITS == 4) prefetch(this->scale_at(k));
  }

  // A code that is left in its place is a subnormal float, 2 ** (BITS * j - 149) times the code.
  DEVICE float2 floats(const Run& run, int j, int i) const {
    unsigned x = word_of(run.codes, i), mask = (1 << BITS) - 1 << BITS * j;
    return {__uint_as_float(x & mask), __uint_as_float(x >> 16 & mask)};
  }
  static DEVICE float input_scale(int j) { return 0x1p100f / (1 << BITS * j); }
  DEVICE float less_zero(const Run& run, float dot, float sum_of_inputs) const {
    return fmaf(__uint_as_float(run.zero), sum_of_inputs * -0x1p100f, dot);
  }
  DEVICE float factor(const Run& run, int) const { return this->scale_of(run.scale) * 0x1p49f; }
};

// As halves the codes are 2 ** FP4_SHORTFALL too small. As floats they are 2 ** 126 too small, and the inputs make up
// as much of that as they can.
struct E2m1 : Channel<4> {
  using Channel::Channel;
  static constexpr int FLOAT_SHORTFALL = 26;
  struct Run { uint4 codes; unsigned scales; };

  static DEVICE float input_scale(int) { return 0x1p100f; }
  DEVICE uint4 unpack(const Run& run, int j) const {
    return each_word(run.codes, [&](unsigned x) { return e2m1_in_halves(x, j); });
  }
  DEVICE float2 floats(const Run& run, int j, int i) const {
    unsigned both = e2m1_in_bfloat16(word_of(run.codes, i), j);
    return {__uint_as_float(both << 16 & 0x81C00000), __uint_as_float(both & 0x81C00000)};
  }
};

// Exact for scale bytes from 113 to 140. In `decode`, smaller ones give zeros.
struct Mxfp4 : E2m1 {
  using E2m1::E2m1;

  DEVICE Run fetch(int k) const { return {fetch_codes(k), stored.scales[first_scale + (k >> 5)]}; }
  DEVICE float factor(const Run& run, int) const { return scale_value(min(int(run.scales) + FLOAT_SHORTFALL, 255)); }
  DEVICE uint4 decode(const Run& run, int j) const {
    // Two steps, since no one half holds both the shortfall and a large scale.
    half2 restore = twice(15 + FP4_SHORTFALL << 10), scale = twice(min(max(int(run.scales) - 112, 0), 31) << 10);
    return multiply(multiply(unpack(run, j), restore), scale);
  }
};

// A run has two scales. Its values are left 2 ** SHORTFALL too small, so that a scale's factor fits a half.
struct Nvfp4 : E2m1 {
  using E2m1::E2m1;
  static constexpr int EIGHTS = 2, SHORTFALL = 7;
  static constexpr float LAST_FACTOR = 1 << FLOAT_SHORTFALL + FP8_SHORTFALL - SHORTFALL;

  DEVICE Run fetch(int k) const {
    return {fetch_codes(k), load<unsigned short>(stored.scales + (first_scale + (k >> 4)))};
  }
  // Both, 2 ** FP8_SHORTFALL too small.
  DEVICE half2 scales(const Run& run) const { return __byte_perm(run.scales, 0, 0x4140) << 7; }
  DEVICE float factor(const Run& run, int j) const { return to_floats(scales(run) >> (j < 2 ? 0 : 16)).x; }
  DEVICE uint4 decode(const Run& run, int j) const {
    half2 factors = multiply(scales(run), twice(15 + FP4_SHORTFALL + FP8_SHORTFALL - SHORTFALL << 10));
    return multiply(unpack(run, j), __byte_perm(factors, 0, j < 2 ? 0x1010 : 0x3232));
  }
  DEVICE float row_factor() const { return Channel::row_factor() * (1 << SHORTFALL); }
};

template <int WHICH> struct FormatOf { using Type = Fp16; };
template <> struct FormatOf<FP8> { using Type = Fp8; };
template <> struct FormatOf<INT8> { using Type = Integers<8>; };
template <> struct FormatOf<INT4> { using Type = Integers<4>; };
template <> struct FormatOf<MXFP4> { using Type = Mxfp4; };
template <> struct FormatOf<NVFP4> { using Type = Nvfp4; };
