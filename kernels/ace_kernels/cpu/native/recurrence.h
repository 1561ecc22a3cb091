// A recurrent layer between its projections: the convolution, the recurrence, and the gated norm.
//
// The recurrence runs token by token in float32, so no result depends on where a chunk ends.
// A layer's state is [heads][state_dim][head_dim], then the last inputs, [taps - 1][channels].
#pragma once

#include <vector>

#include "norm.h"
#include "threads.h"

// What one token brings to one head, and where its output goes.
struct Token {
  const float *x, *b, *c;
  const float* scalars;  // The head's raw time step. Any beta lies `heads` further on.
  float step, kept;      // The time step, and the share of the state that it leaves.
  float* y;
};

// For some columns of a head's state: state = kept * state + outer(B, written); y += C @ state.
template <int Vectors>
ALWAYS_INLINE void write_and_read(const Token& token, float* state, int stride, int rows, int width,
                                  const Floats (&written)[Vectors], Floats (&y)[Vectors]) {
  const Floats kept = splat(token.kept);
  for (int n = 0; n < rows; n++, state += stride) {
    const Floats b = splat(token.b[n]), c = splat(token.c[n]);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Floats old = load_within(state, v * kLanes, width);
      const Floats value = multiply_add(old, kept, written[v] * b);
      store_within(state, v * kLanes, width, value);
      y[v] = multiply_add(value, c, y[v]);
    }
  }
}

// The rule, in mamba.h or delta_rule.h, says what a token does to a head's state.
template <class Rule>
struct Recurrence {
  const Batch& batch;
  const StatePool& pool;
  const RecurrentLayer& layer;
  const float* projected;  // Each row: the gate, the channels (x, B, C), then any time steps.
  const float* scalars;    // Each row: the heads' time steps, then their betas. Null for Mamba.
  float* out;

  void run(Threads& threads, Scratch<float>& scratch) const {
    std::vector<Chunk> chunks;
    for (int row = 0; row < batch.rows; row = chunks.back().end) {
      const int32_t* slots = pool.slots + 2 * batch.sequences[row];
      chunks.push_back({row, batch.end_of_sequence(row), state_at(slots[0]), state_at(slots[1])});
    }
    float* convolved = scratch.reserve(size_t{1} * batch.rows * channels());

    const int count = chunks.size(), slabs = ceil_div(channels(), kSlabChannels);
    threads.for_each(count * slabs, [&](int task) {
      convolve(chunks[task / slabs], task % slabs * kSlabChannels, convolved);
    });
    threads.for_each(count * pool.heads, [&](int task) {
      recur(chunks[task / pool.heads], task % pool.heads, convolved);
    });
    threads.for_each(batch.rows, [&](size_t row) {
      Rule::gate_and_norm(pool, layer.norm, input_row(row), out + row * inner());
    });
  }

 private:
  static constexpr int kSlabChannels = 128;
  static constexpr int kWideVectors = 4;  // Enough independent sums to hide an addition's latency.

  struct Chunk {
    int first, end;
    const float* read;  // Null for zeros. It may equal `written`.
    float* written;
  };

  int inner() const { return pool.heads * pool.head_dim; }
  int channels() const { return inner() + 2 * pool.groups * pool.state_dim; }
  size_t matrix_floats() const { return size_t{1} * inner() * pool.state_dim; }
  const float* input_row(size_t row) const {
    return projected + row * (inner() + channels() + (scalars ? 0 : pool.heads));
  }
  const float* scalars_row(size_t row) const {
    return scalars ? scalars + row * 2 * pool.heads : input_row(row) + inner() + channels();
  }

  float* state_at(int slot) const {
    const size_t floats = matrix_floats() + (pool.taps - 1) * channels();
    return slot == kNone ? nullptr
                         : pool.storage + (size_t{1} * slot * pool.layers + layer.layer) * floats;
  }

  void convolve(const Chunk& chunk, int first, float* convolved) const {
    static constexpr float kZeros[kSlabChannels] = {};
    const int all = channels(), width = std::min(kSlabChannels, all - first), past = pool.taps - 1;
    const size_t history = matrix_floats() + first;
    // Rows before the chunk's first are those that the state remembers.
    const auto inputs_at = [&](int row) {
      if (row >= chunk.first) return input_row(row) + inner() + first;
      return chunk.read ? chunk.read + history + (row - chunk.first + past) * all : kZeros;
    };
    for (int row = chunk.first; row < chunk.end; row++) {
      Floats sums[kSlabChannels / kLanes];
      for (int i = 0; i < width; i += kLanes)
        sums[i / kLanes] = load_within(layer.conv_bias + first, i, width);
      for (int tap = 0; tap <= past; tap++) {
        const float *inputs = inputs_at(row - past + tap),
                    *weights = layer.taps + tap * all + first;
        for (int i = 0; i < width; i += kLanes)
          sums[i / kLanes] = multiply_add(load_within(inputs, i, width),
                                          load_within(weights, i, width), sums[i / kLanes]);
      }
      float* to = convolved + size_t{1} * row * all + first;
      for (int i = 0; i < width; i += kLanes)
        store_within(to, i, width, times_sigmoid(sums[i / kLanes], sums[i / kLanes]));
    }
    for (int i = 0; i < past; i++)
      std::copy_n(inputs_at(chunk.end - past + i), width, chunk.written + history + i * all);
  }

  void recur(const Chunk& chunk, int head, const float* convolved) const {
    const int dim = pool.head_dim, group = head / (pool.heads / pool.groups);
    const size_t floats = size_t{1} * dim * pool.state_dim;
    float* state = chunk.written + head * floats;
    if (!chunk.read)
      std::fill_n(state, floats, 0);
    else if (chunk.read != chunk.written)
      std::copy_n(chunk.read + head * floats, floats, state);

    for (size_t row = chunk.first; row < static_cast<size_t>(chunk.end); row++) {
      const float* x = convolved + row * channels();
      const float* b = x + inner() + group * pool.state_dim;
      const float* own = scalars_row(row) + head;
      const float raw = *own + layer.dt_bias[head];
      const float step = raw > 20 ? raw : std::log1p(std::exp(raw));
      const Rule rule(pool, layer, head,
                      {x + head * dim, b, b + pool.groups * pool.state_dim, own, step,
                       std::exp(step * layer.decay[head]), out + row * inner() + head * dim});
      int at = 0;
      for (; at + kWideVectors * kLanes <= dim; at += kWideVectors * kLanes)
        rule.template apply<kWideVectors>(state, at, kWideVectors * kLanes);
      for (; at < dim; at += kLanes) rule.template apply<1>(state, at, dim - at);
    }
  }
};
