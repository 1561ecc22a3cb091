// The library's entry points: pack a matrix, and run a recorded step in one call.

#include <deque>
#include <exception>

#include "attention.h"
#include "linear.h"

struct Step {
  const Batch& all;
  const Batch& sampled;
  const int32_t* sampled_rows;
  const Pool& pool;
  float* result;
};

// The threads and working memory of one back end. It runs one call at a time.
struct Machine {
  Threads threads;
  std::deque<Scratch<float>> activations;
  Scratch<Element> tiles;
  Scratch<float> floats;
  Scratch<Softmax> softmaxes;

  explicit Machine(int thread_count) : threads(thread_count) {}

  const float* read(int buffer) { return buffer == kNone ? nullptr : activations[buffer].data(); }

  float* write(size_t buffer, size_t count) {
    while (activations.size() <= buffer) activations.emplace_back();
    return activations[buffer].reserve(count);
  }

  void execute(const Instruction& op, const Step& step) {
    const Batch& batch = op.sampled_only ? step.sampled : step.all;
    if (batch.rows == 0) return;
    const size_t width = op.width;
    float* out = op.output == kNone ? step.result : write(op.output, batch.rows * width);
    const float *input = read(op.input), *second = read(op.second_input);
    switch (op.opcode) {
      case Opcode::kEmbed:
        return threads.for_each(batch.rows, [&](int row) {
          unpack_row(*op.matrix, batch.tokens[row], out + row * width);
        });
      case Opcode::kAngles:
        return compute_angles(threads, batch, op.vector, op.width, out);
      case Opcode::kLinear:
        return Linear{*op.matrix, input, op.vector, op.epsilon, second, out, batch.rows}.run(
            threads, tiles, floats);
      case Opcode::kRotateAndStore:
        return RotateAndStore{batch, step.pool, op.layer, input, second, out}.run(threads);
      case Opcode::kAttend:
        return Attention{batch, step.pool, op.layer, input, out}.run(threads, softmaxes, floats);
      case Opcode::kKeepSampled:
        for (int row = 0; row < batch.rows; row++)
          std::copy_n(input + step.sampled_rows[row] * width, width, out + row * width);
    }
  }
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns null if the system refuses the threads.
EXPORT Machine* create_machine(int32_t threads) try {
  return new Machine(threads);
} catch (const std::exception&) {
  return nullptr;
}

EXPORT void destroy_machine(Machine* machine) { delete machine; }

// Packs `count` rows of a source matrix, the first of which is its row `first`.
EXPORT void pack_rows(Machine* machine, const Matrix* matrix, const float* weights,
                      const float* biases, int32_t first, int32_t count) {
  machine->threads.for_each(count, [&](size_t i) {
    pack_row(*matrix, first + i, weights + i * matrix->inputs, biases[i]);
  });
}

// Returns false if memory runs out.
EXPORT bool run_step(Machine* machine, const Instruction* program, int32_t length, const Batch* all,
                     const Batch* sampled, const int32_t* sampled_rows, const Pool* pool,
                     float* result) try {
  const Step step{*all, *sampled, sampled_rows, *pool, result};
  for (int i = 0; i < length; i++) machine->execute(program[i], step);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
