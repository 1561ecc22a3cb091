// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <cstddef>
#include <cstdint>

struct Matrix {
  void* strips;   // [columns / kStrip][padded inputs / word][kStrip] words
  float* scales;  // [columns]
  float* biases;  // [columns]
  int32_t inputs;
  int32_t outputs;
  int32_t gated;  // Then each panel is a strip of the gate and the same strip of the up matrix.
};

struct Batch {
  const int32_t* tokens;
  const int32_t* positions;
  const int32_t* sequences;
  const int32_t* page_tables;
  int32_t table_width;
  int32_t rows;

  const int32_t* pages_of(int row) const {
    return page_tables + static_cast<size_t>(sequences[row]) * table_width;
  }
};

struct Pool {
  char* storage;  // [pages][layers][kv_heads] pages of one head
  int32_t layers;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
};

enum class Opcode : int32_t { kEmbed, kAngles, kLinear, kRotateAndStore, kAttend, kKeepSampled };

constexpr int32_t kNone = -1;

struct Instruction {
  Opcode opcode;
  int32_t sampled_only;  // Whether the output has only the sampled rows.
  int32_t input;         // These three number the activation buffers, or are kNone.
  int32_t second_input;  // A residual, or angles.
  int32_t output;        // kNone stands for the step's result.
  int32_t width;         // Of the output.
  int32_t layer;
  float epsilon;
  const float* vector;  // A norm's weight, or rotary frequencies.
  const Matrix* matrix;
};
