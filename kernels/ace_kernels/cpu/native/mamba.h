// Mamba-2's rule for recurrence.h: a token adds the outer product of x and B to the state.
#pragma once

#include "recurrence.h"

struct Mamba {
  const Token token;
  const int dim, state_dim;
  const float skip;

  Mamba(const StatePool& pool, const RecurrentLayer& layer, int head, const Token& token)
      : token(token), dim(pool.head_dim), state_dim(pool.state_dim), skip(layer.skip[head]) {}

  // Updates the state's columns from `at`, of which there are at least `width`.
  template <int Vectors>
  ALWAYS_INLINE void apply(float* state, int at, int width) const {
    Floats written[Vectors], y[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Floats x = load_within(token.x + at, v * kLanes, width);
      written[v] = x * token.step;
      y[v] = x * skip;
    }
    write_and_read(token, state + at, dim, state_dim, width, written, y);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) store_within(token.y + at, v * kLanes, width, y[v]);
  }

  static void gate_and_norm(const StatePool& pool, const Norm& norm, const float* gate, float* y) {
    const int width = pool.heads * pool.head_dim;
    silu_gate(y, width, gate);
    normalize_parts(y, width, width / pool.groups, norm);
  }
};
