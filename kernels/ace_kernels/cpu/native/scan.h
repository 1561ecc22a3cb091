// A Mamba-2 layer between its projections: the convolution, the recurrence, and the gated norm.
//
// The recurrence runs token by token in float32, so no result depends on where a chunk ends.
// A layer's state is [heads][state_dim][head_dim], then the last inputs, [taps - 1][channels].
#pragma once

#include <vector>

#include "norm.h"
#include "threads.h"

struct Scan {
  const Batch& batch;
  const StatePool& pool;
  const MambaLayer& mamba;
  const float* projected;  // Each row: the gate, the channels (x, B, C), a time step for each head.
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
    threads.for_each(batch.rows, [&](int row) { gate_and_norm(row); });
  }

 private:
  static constexpr int kSlabChannels = 128;
  static constexpr int kWideVectors = 4;  // Enough independent sums to hide an addition's latency.

  struct Chunk {
    int first, end;
    const float* read;  // Null for zeros. It may equal `written`.
    float* written;
  };

  // What one token does to one head.
  struct Update {
    const float *x, *b, *c;
    float step, kept, skip;
    float* y;
  };

  int inner() const { return pool.heads * pool.head_dim; }
  int channels() const { return inner() + 2 * pool.groups * pool.state_dim; }
  size_t matrix_floats() const { return size_t{1} * inner() * pool.state_dim; }
  const float* input_row(size_t row) const {
    return projected + row * (inner() + channels() + pool.heads);
  }

  float* state_at(int slot) const {
    const size_t floats = matrix_floats() + (pool.taps - 1) * channels();
    return slot == kNone ? nullptr
                         : pool.storage + (size_t{1} * slot * pool.layers + mamba.layer) * floats;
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
        sums[i / kLanes] = load_within(mamba.conv_bias + first, i, width);
      for (int tap = 0; tap <= past; tap++) {
        const float *inputs = inputs_at(row - past + tap),
                    *weights = mamba.taps + tap * all + first;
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
      const float raw = input_row(row)[inner() + channels() + head] + mamba.dt_bias[head];
      const float step = raw > 20 ? raw : std::log1p(std::exp(raw));
      const Update update = {x + head * dim,
                             b,
                             b + pool.groups * pool.state_dim,
                             step,
                             std::exp(step * mamba.decay[head]),
                             mamba.skip[head],
                             out + row * inner() + head * dim};
      int at = 0;
      for (; at + kWideVectors * kLanes <= dim; at += kWideVectors * kLanes)
        apply<kWideVectors>(update, state, at, kWideVectors * kLanes);
      for (; at < dim; at += kLanes) apply<1>(update, state, at, dim - at);
    }
  }

  // Updates the state's columns from `at`, of which there are at least `width`.
  template <int Vectors>
  ALWAYS_INLINE void apply(const Update& update, float* state, int at, int width) const {
    const int dim = pool.head_dim, state_dim = pool.state_dim;
    const Floats kept = splat(update.kept);
    Floats stepped[Vectors], y[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Floats x = load_within(update.x + at, v * kLanes, width);
      stepped[v] = x * update.step;
      y[v] = x * update.skip;
    }
    state += at;
    for (int n = 0; n < state_dim; n++, state += dim) {
      const Floats b = splat(update.b[n]), c = splat(update.c[n]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; v++) {
        const Floats old = load_within(state, v * kLanes, width);
        const Floats value = multiply_add(old, kept, stepped[v] * b);
        store_within(state, v * kLanes, width, value);
        y[v] = multiply_add(value, c, y[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) store_within(update.y + at, v * kLanes, width, y[v]);
  }

  void gate_and_norm(size_t row) const {
    const int width = inner(), part = width / pool.groups;
    float* y = out + row * width;
    for (int i = 0; i < width; i += kLanes) {
      const Floats gate = load_within(input_row(row), i, width);
      store_within(y, i, width, load_within(y, i, width) * times_sigmoid(gate, gate));
    }
    for (int at = 0; at < width; at += part)
      normalize(y + at, part, {mamba.norm.weight + at, mamba.norm.epsilon}, nullptr, y + at);
  }
};
