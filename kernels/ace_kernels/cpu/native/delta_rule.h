// Gated DeltaNet's rule for recurrence.h: a token writes what the state lacks for its key.
//
// x is the value, B the key and C the query. The last two are scaled to unit length as they are used.
#pragma once

#include "recurrence.h"

struct DeltaRule {
  static constexpr float kUnitEpsilon = 1e-6f;

  const Token token;
  const int dim, state_dim;
  const float beta, key_scale, query_scale;

  DeltaRule(const StatePool& pool, const RecurrentLayer&, int, const Token& token)
      : token(token),
        dim(pool.head_dim),
        state_dim(pool.state_dim),
        beta(1 / (1 + std::exp(-token.scalars[pool.heads]))),
        key_scale(1 / std::sqrt(sum_of_squares(token.b, state_dim) + kUnitEpsilon)),
        query_scale(1 / std::sqrt((sum_of_squares(token.c, state_dim) + kUnitEpsilon) * state_dim)) {}

  // Updates the state's columns from `at`, of which there are at least `width`.
  template <int Vectors>
  ALWAYS_INLINE void apply(float* state, int at, int width) const {
    Floats recalled[Vectors] = {}, written[Vectors], y[Vectors] = {};
    for (int n = 0; n < state_dim; n++)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; v++) {
        const Floats old = load_within(state + n * dim + at, v * kLanes, width);
        recalled[v] = multiply_add(old, splat(token.b[n]), recalled[v]);
      }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++) {
      const Floats value = load_within(token.x + at, v * kLanes, width);
      written[v] = (value - recalled[v] * (token.kept * key_scale)) * (beta * key_scale);
    }
    write_and_read(token, state + at, dim, state_dim, width, written, y);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; v++)
      store_within(token.y + at, v * kLanes, width, y[v] * query_scale);
  }

  static void gate_and_norm(const StatePool& pool, const Norm& norm, const float* gate, float* y) {
    const int width = pool.heads * pool.head_dim;
    normalize_parts(y, width, pool.head_dim, norm);
    silu_gate(y, width, gate);
  }
};
