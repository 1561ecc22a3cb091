// The structures that Python fills in. abi.py mirrors them field for field.
#pragma once

#include <cstddef>
#include <cstdint>

enum class Format : int32_t { kPlain, kInt8, kMxfp4, kFp8 };

struct Matrix {
  char* streams;  // See weights.h.
  size_t stream_bytes;
  float* scales;  // [columns]
  float* biases;  // [columns]
  Format format;
  int32_t inputs;
  int32_t outputs;
  int32_t gated;  // If set, each panel is a strip of the gate and the same strip of the up matrix.
};

struct Norm {
  const float* weight;  // Null for no norm.
  float epsilon;
};

// The parameters of each opcode.

struct Embedding {
  const Matrix* matrix;
  float scale;
};

struct Rotary {
  const float* frequencies;
};

enum class Gate : int32_t { kSilu, kGelu };

struct Projection {
  const Matrix* matrix;
  Norm norm;  // Applied to the input.
  Gate gate;  // If the matrix is gated.
};

struct AttentionLayer {
  int32_t pool;
  int32_t layer;
  float scale;
  Norm query_norm;
  Norm key_norm;
};

struct RecurrentLayer {
  int32_t layer;
  const float* taps;
  const float* conv_bias;
  const float* dt_bias;
  const float* decay;
  const float* skip;  // Only Mamba has it.
  Norm norm;
};

struct ExpertsLayer {
  Norm norm;
  const Matrix* router;
  const Matrix* gate_up;  // [experts], as is the next
  const Matrix* down;
  int32_t chosen;
  int32_t renormalized;
};

struct SigmoidGate {
  int32_t width;  // That of the gated rows, or 1.
};

enum class Opcode : int32_t {
  kEmbed,
  kAngles,
  kLinear,
  kAddNormed,
  kRotateAndStore,
  kAttend,
  kScan,
  kKeepSampled,
  kDeltaRule,
  kAddExperts,
  kSigmoidGate,
};

constexpr int32_t kNone = -1;

struct Instruction {
  Opcode opcode;
  int32_t sampled_only;  // Whether the output has only the sampled rows.
  int32_t input;         // These three number the activation buffers, or are kNone.
  int32_t second_input;  // A residual, angles or a gate.
  int32_t output;        // kNone stands for the step's result.
  int32_t width;         // Floats in a row of the output.
  const void* parameters;
};

// What changes from step to step.

struct Batch {
  const int32_t* positions;
  const int32_t* sequences;
  int32_t rows;

  // The row after the last of `row`'s sequence.
  int end_of_sequence(int row) const {
    const int sequence = sequences[row];
    while (row < rows && sequences[row] == sequence) row++;
    return row;
  }
};

struct KVPool {
  char* storage;  // [pages][layers][kv_heads] pages of one head
  int32_t layers;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t window;  // INT32_MAX for full attention.
  int32_t table_width;
  const int32_t* page_tables;

  const int32_t* pages_of(size_t sequence) const { return page_tables + sequence * table_width; }
};

struct StatePool {
  float* storage;  // [slots][layers] states
  int32_t layers;
  int32_t heads;
  int32_t head_dim;
  int32_t groups;
  int32_t state_dim;
  int32_t taps;
  const int32_t* slots;  // [sequences] The slot read or kNone, and the slot written.
};

constexpr int kKVPools = 2;

struct StepArgs {
  const int32_t* tokens;
  Batch batch;
  const int32_t* sampled_rows;
  int32_t sampled_count;
  float* result;
  KVPool kv_pools[kKVPools];
  StatePool state_pool;
};
