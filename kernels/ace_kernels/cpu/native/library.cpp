// The library's entry points: pack a matrix, run a recorded step in one call, and copy KV slots.

#include <deque>
#include <exception>
#include <optional>

#include "attention.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "mamba.h"
#include "rotary.h"

// The threads and working memory of one back end. It runs one call at a time.
struct Context {
  Threads threads;
  std::deque<Scratch<float>> activations;
  Linear::Memory linear;
  Mixture::Memory mixture;
  Scratch<float> floats;
  Scratch<Softmax> softmaxes;

  explicit Context(int thread_count) : threads(thread_count) {}

  const float* read(int buffer) { return buffer == kNone ? nullptr : activations[buffer].data(); }

  float* write(size_t buffer, size_t count) {
    while (activations.size() <= buffer) activations.emplace_back();
    return activations[buffer].reserve(count);
  }
};

// Executes a program's instructions for one step.
class Interpreter {
 public:
  Interpreter(Context& context, const StepArgs& step) : context_(context), step_(step) {
    for (int i = 0; i < step.sampled_count; i++) {
      sampled_positions_.push_back(step.batch.positions[step.sampled_rows[i]]);
      sampled_sequences_.push_back(step.batch.sequences[step.sampled_rows[i]]);
    }
    sampled_ = {sampled_positions_.data(), sampled_sequences_.data(), step.sampled_count};
  }

  void execute(const Instruction& op) {
    const Batch& batch = op.sampled_only ? sampled_ : step_.batch;
    if (batch.rows == 0) return;
    const size_t width = op.width;
    float* out = op.output == kNone ? step_.result : context_.write(op.output, batch.rows * width);
    const float *input = context_.read(op.input), *second = context_.read(op.second_input);
    Threads& threads = context_.threads;
    switch (op.opcode) {
      case Opcode::kEmbed: {
        const auto& table = parameters<Embedding>(op);
        return threads.for_each(batch.rows, [&](int row) {
          const int token = step_.tokens[op.sampled_only ? step_.sampled_rows[row] : row];
          unpack_row(*table.matrix, token, table.scale, out + row * width);
        });
      }
      case Opcode::kAngles:
        return threads.for_each(batch.rows, [&](int row) {
          const float* frequencies = parameters<Rotary>(op).frequencies;
          compute_angles(batch.positions[row], frequencies, width, out + row * width);
        });
      case Opcode::kLinear: {
        Linear linear(parameters<Projection>(op), input, second, out, batch.rows);
        return Linear::run(&linear, 1, threads, context_.linear);
      }
      case Opcode::kAddExperts:
        return Mixture(parameters<ExpertsLayer>(op), input, out, batch.rows, context_.mixture)
            .run(threads, context_.linear);
      case Opcode::kSigmoidGate:
        return threads.for_each(batch.rows, [&](size_t row) {
          const int gates = parameters<SigmoidGate>(op).width;
          sigmoid_gate(input + row * width, width, second + row * gates, gates, out + row * width);
        });
      case Opcode::kAddNormed:
        return threads.for_each(batch.rows, [&](int row) {
          const size_t at = row * width;
          normalize(input + at, width, parameters<Norm>(op), second + at, out + at);
        });
      case Opcode::kRotateAndStore: {
        const auto& layer = parameters<AttentionLayer>(op);
        const KVPool& pool = step_.kv_pools[layer.pool];
        return RotateAndStore{batch, pool, layer, input, second, out}.run(threads);
      }
      case Opcode::kAttend: {
        const auto& layer = parameters<AttentionLayer>(op);
        const KVPool& pool = step_.kv_pools[layer.pool];
        std::optional<Partition>& partition = partitions_[op.sampled_only][layer.pool];
        if (!partition) partition.emplace(batch, pool);
        return Attention{*partition, pool, layer, input, out}.run(threads, context_.softmaxes,
                                                             context_.floats);
      }
      case Opcode::kScan:
        return recur<Mamba>(batch, parameters<RecurrentLayer>(op), input, nullptr, out);
      case Opcode::kDeltaRule:
        return recur<DeltaRule>(batch, parameters<RecurrentLayer>(op), input, second, out);
      case Opcode::kKeepSampled:
        for (int row = 0; row < batch.rows; row++)
          std::copy_n(input + step_.sampled_rows[row] * width, width, out + row * width);
    }
  }

 private:
  template <class Parameters>
  static const Parameters& parameters(const Instruction& op) {
    return *static_cast<const Parameters*>(op.parameters);
  }

  template <class Rule>
  void recur(const Batch& batch, const RecurrentLayer& layer, const float* projected,
             const float* scalars, float* out) {
    const Recurrence<Rule> recurrence{batch, step_.state_pool, layer, projected, scalars, out};
    recurrence.run(context_.threads, context_.floats);
  }

  Context& context_;
  const StepArgs& step_;
  std::vector<int32_t> sampled_positions_, sampled_sequences_;
  Batch sampled_;
  std::optional<Partition> partitions_[2][kKVPools];
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns null if the system refuses the threads.
EXPORT Context* create_context(int32_t threads) try {
  return new Context(threads);
} catch (const std::exception&) {
  return nullptr;
}

EXPORT void destroy_context(Context* context) { delete context; }

// Packs `count` rows of a source matrix, the first of which is its row `first`. Each is
// `row_bytes` of floats, or of codes with a scale in `group_scales` for every 32.
EXPORT void pack_rows(Context* context, const Matrix* matrix, const char* rows, size_t row_bytes,
                      const float* group_scales, const float* biases, int32_t first,
                      int32_t count) {
  with_reader(*matrix, [&](auto reader) {
    const int groups = group_scales ? ceil_div(matrix->inputs, reader.kTerms) : 0;
    context->threads.for_each(count, [&](size_t i) {
      const int column = column_of(*matrix, first + i);
      matrix->biases[column] = biases[i];
      matrix->scales[column] =
          pack_column(reader, *matrix, column, rows + i * row_bytes, group_scales + i * groups);
    });
  });
}

// Returns false if memory runs out.
EXPORT bool run_step(Context* context, const Instruction* program, int32_t length,
                     const StepArgs* step) try {
  Interpreter interpreter(*context, *step);
  for (int i = 0; i < length; i++) interpreter.execute(program[i]);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// These two use no context, so they may run beside a step.

EXPORT void read_slots(const KVPool* pool, const int64_t* slots, size_t count, char* rows) {
  copy_slots<false>(*pool, slots, count, rows);
}

EXPORT void write_slots(const KVPool* pool, const int64_t* slots, size_t count, char* rows) {
  copy_slots<true>(*pool, slots, count, rows);
}
