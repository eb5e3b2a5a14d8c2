// What the kernels of dense matmuls share: their parameters, and where a block's channels, inputs and sums belong.
// LAYOUT is the weight's. With NORM the input is replaced by its RMS norm as it is read.
#pragma once
#include "sm70/matmul.cuh"

using Format = FormatOf<LAYOUT>::Type;

// The same work for each group, which is blockIdx.z. `channels` and `columns` are one group's, and `stride` is x's.
// With an `activation`, the first half of the channels is the gate. `out` holds halves, or if `wide` floats.
#define MATMUL_PARAMETERS                                                                                          \
  const half *x, const half *norm, WEIGHT_PARAMETERS(w), const half *bias, void *out, int64 stride, int64 out_stride, \
      int tokens, int channels, int columns, int activation, int wide, float eps
#define MATMUL \
  Matmul{x, norm, WEIGHT(w), bias, out, stride, out_stride, tokens, channels, columns, activation, wide, eps}

struct NormedRow {
  Row values, gains;
  float scale;

  DEVICE uint4 operator()(int k) const {
    uint4 x = values(k);
    if (!NORM) return x;
    uint4 gain = gains(k);
    auto normed = [&](int i) {
      float2 a = to_floats(word_of(x, i)), b = to_floats(word_of(gain, i));
      return to_halves(a.x * scale * b.x, a.y * scale * b.y);
    };
    return {normed(0), normed(1), normed(2), normed(3)};
  }
};

template <class Format> struct MatmulOf {
  const half *x, *norm;
  Stored weight;
  const half* bias;
  void* out;
  int64 stride, out_stride;
  int tokens, channels, columns, activation, wide;
  float eps;

  // In the order of the tiles, each gate row is followed by its up row.
  DEVICE int number(int i) const {
    unsigned at = min(i, channels - 1);
    return blockIdx.z * channels + (activation ? at / 2 + at % 2 * (channels >> 1) : at);
  }

  DEVICE Format channel(int i) const { return {weight, number(i), columns}; }

  DEVICE NormedRow row(int token, float scale = 1) const {
    return {{x + min(token, tokens - 1) * stride + blockIdx.z * columns}, {norm}, scale};
  }

  // One over a token's root mean square, by a whole warp.
  DEVICE float scale(int token) const {
    Row values = row(token).values;
    float squares = 0;
#pragma unroll 4
    for (int k = 8 * lane_id(); k < columns; k += 8 * 32) squares = dot8(values(k), values(k), squares);
    return rsqrtf(warp_sum(squares) / columns + eps);
  }

  DEVICE void put(int64 at, float value) const {
    if (wide) static_cast<float*>(out)[at] = value;
    else static_cast<half*>(out)[at] = to_half(value);
  }

  // These three take the sums of the even channel i and of the next.
  DEVICE void finish(int token, int i, float2 acc) const {
    if (token < tokens && i < channels) write(token, i, completed(i, acc));
  }

  DEVICE float2 completed(int i, float2 acc, bool adds_bias = true) const {
    acc = with_row_factors(acc, [&](int j) { return channel(j); }, i);
    if (bias && adds_bias) acc.x += to_float(bias[number(i)]), acc.y += to_float(bias[number(i + 1)]);
    return acc;
  }

  DEVICE void write(int token, int i, float2 acc) const {
    if (activation) return put(token * out_stride + i / 2, activate(acc.x, acc.y, activation));
    int64 at = token * out_stride + blockIdx.z * channels + i;
    put(at, acc.x);
    if (i + 1 < channels) put(at + 1, acc.y);
  }
};
using Matmul = MatmulOf<Format>;
