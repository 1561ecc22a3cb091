// Runs every kernel with no Python, so that a sanitizer or an emulator can watch.
//
// Each odd-shaped model runs a sequence in one step, and prints the float32 results. It then runs
// the sequence in chunks and forks, and fails unless those give the same bits. Every buffer is on
// the heap, and exactly as large as it must be.

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>

#include "library.cpp"

constexpr int kVocabulary = 37, kLength = 290, kPages = ceil_div(kLength, kPageTokens);

struct Sizes {
  int hidden, inner, heads, kv_heads, head_dim, window, state_head_dim;
};

struct Chunk {
  int start, end, logits;
  int fork = 0;  // Past its first block, a fork has pages of its own. It has no state.
};

class Model {
 public:
  Model(Context* context, Sizes sizes, Format format, bool recurrent)
      : context_(context), format_(format), hidden_(sizes.hidden) {
    const auto [hidden, inner, heads, kv_heads, dim, window, state_dim] = sizes;
    const int table = add(Opcode::kEmbed, hidden, Embedding{matrix(hidden, kVocabulary), 9});
    const int angles = add(Opcode::kAngles, dim, Rotary{floats(dim / 2, 0)});
    int x = recurrent ? add_experts(add_recurrent(table, state_dim), inner) : table;
    for (int pool = 0; pool < kKVPools; pool++) {
      const size_t page = kv_heads * kPageTokens * Page::token_bytes(dim);
      step_.kv_pools[pool] = {stale(3 * kPages * page),  1,      heads, kv_heads, dim,
                              pool ? window : INT32_MAX, kPages, {}};
      const AttentionLayer layer = {pool, 0, 0.2f, pool ? norm(dim) : Norm{}, norm(dim)};
      const int qkv = linear(x, hidden, (heads + 2 * kv_heads) * dim, norm(hidden));
      int queries = add(Opcode::kRotateAndStore, heads * dim, layer, qkv, pool ? kNone : angles);
      if (pool == kKVPools - 1) {
        sampled_only_ = true;
        x = add(Opcode::kKeepSampled, hidden, 0, x);
        queries = add(Opcode::kKeepSampled, heads * dim, 0, queries);
      }
      const int attended = add(Opcode::kAttend, heads * dim, layer, queries);
      x = add(Opcode::kAddNormed, hidden, norm(hidden), linear(attended, heads * dim, hidden), x);
      const Projection up = {matrix(hidden, inner, true), norm(hidden), static_cast<Gate>(pool)};
      x = linear(add(Opcode::kLinear, inner, up, x), inner, hidden, {}, x);
    }
    program_.back().output = kNone;
  }

  std::vector<float> run(const std::vector<Chunk>& chunks) {
    std::vector<int32_t> tokens, positions, sequences, sampled, tables, slots;
    for (const Chunk& chunk : chunks) {
      for (int position = chunk.start; position < chunk.end; position++) {
        if (position >= chunk.end - chunk.logits) sampled.push_back(tokens.size());
        tokens.push_back(position * position % kVocabulary);
        positions.push_back(position);
        sequences.push_back(&chunk - chunks.data());
      }
      for (int page = 0; page < kPages; page++)
        tables.push_back(page < kBlockPages ? kBlockPages - 1 - page : page + chunk.fork * kPages);
      slots.insert(slots.end(), {chunk.start ? 0 : kNone, 0});
    }
    std::vector<float> result(sampled.size() * hidden_);
    step_.tokens = exact(tokens);
    step_.batch = {exact(positions), exact(sequences), static_cast<int32_t>(tokens.size())};
    step_.sampled_rows = exact(sampled);
    step_.sampled_count = sampled.size();
    step_.result = result.data();
    for (KVPool& pool : step_.kv_pools) pool.page_tables = exact(tables);
    step_.state_pool.slots = exact(slots);
    if (!run_step(context_, program_.data(), program_.size(), &step_)) std::abort();
    return result;
  }

  // Leaves in the pools only what a copy of their first `count` slots holds.
  void copy_out_and_in(int count) {
    std::vector<int64_t> slots(count);
    std::iota(slots.begin(), slots.end(), 0);
    for (const KVPool& pool : step_.kv_pools) {
      const size_t bytes = pool.kv_heads * Page::token_bytes(pool.head_dim);
      std::vector<char> rows(count * bytes);
      read_slots(&pool, slots.data(), count, rows.data());
      std::memset(pool.storage, 0xFF, 3 * kPages * kPageTokens * bytes);
      write_slots(&pool, slots.data(), count, rows.data());
    }
  }

 private:
  template <class Value>
  Value* exact(const std::vector<Value>& values) {
    const auto copy = std::make_shared<std::vector<Value>>(values);
    owned_.push_back(copy);
    return copy->data();
  }

  char* stale(size_t bytes) { return exact(std::vector<char>(bytes, '\xFF')); }

  float* floats(int count, float mean, float spread = 0.5f) {
    std::minstd_rand random(count);  // Its own, as compilers evaluate arguments in any order.
    std::vector<float> values(count);
    for (float& value : values) value = mean + spread * (random() % 2001 / 1000.0f - 1);
    return exact(values);
  }

  Norm norm(int width) { return {floats(width, 1), 0.01f}; }

  const Matrix* matrix(int inputs, int outputs, bool gated = false) {
    const int columns = gated ? 2 * round_up(outputs, kStrip) : round_up(outputs, kPanel);
    Matrix packed = {{},      0,    floats(columns, 0, 0), floats(columns, 0, 0), format_, inputs,
                     outputs, gated};
    with_reader(packed, [&](auto reader) {
      packed.stream_bytes = columns / kPanel * panel_bytes<decltype(reader)>(packed);
    });
    packed.streams = exact(std::vector<char>(4 * packed.stream_bytes));

    const int rows = outputs << gated, groups = ceil_div(inputs, 32);
    const float size = 1 / std::sqrt(inputs), *biases = floats(rows, 0);
    if (format_ == Format::kPlain) {
      const char* weights = reinterpret_cast<char*>(floats(rows * inputs, 0, size));
      pack_rows(context_, &packed, weights, inputs * sizeof(float), nullptr, biases, 0, rows);
    } else {
      const bool bytes = format_ != Format::kMxfp4;
      std::vector<char> codes(rows * groups * (bytes ? 32 : 16));
      std::minstd_rand random(rows);
      for (char& code : codes) code = random() % 253 - 126;
      // In E4M3 this byte is NaN, as is 127.
      std::replace(codes.begin(), codes.end(), char(-1), char(0));
      const float scale = size / (bytes ? 127 : 6),
                  *scales = floats(rows * groups, scale, scale / 2);
      pack_rows(context_, &packed, exact(codes), codes.size() / rows, scales, biases, 0, rows);
    }
    return exact<Matrix>({packed});
  }

  // Returns the buffer of the result.
  template <class Parameters>
  int add(Opcode opcode, int width, Parameters parameters, int input = kNone, int second = kNone) {
    const int output = program_.size();
    program_.push_back(
        {opcode, sampled_only_, input, second, output, width, exact<Parameters>({parameters})});
    return output;
  }

  int linear(int x, int inputs, int outputs, Norm norm = {}, int residual = kNone) {
    return add(Opcode::kLinear, outputs, Projection{matrix(inputs, outputs), norm, {}}, x,
               residual);
  }

  // A Mamba layer, and then a DeltaNet layer.
  int add_recurrent(int x, int dim) {
    const int heads = 2, state = 7, taps = 3, inner = heads * dim, channels = inner + 2 * state;
    float* storage = floats(2 * (inner * state + (taps - 1) * channels), 0);
    step_.state_pool = {storage, 2, heads, dim, 1, state, taps, {}};
    RecurrentLayer layer = {0,
                            floats(taps * channels, 0),
                            floats(channels, 0),
                            floats(heads, -2),
                            floats(heads, -1),
                            floats(heads, 1),
                            norm(inner)};
    int projected = linear(x, hidden_, inner + channels + heads, norm(hidden_));
    x = linear(add(Opcode::kScan, inner, layer, projected), inner, hidden_, {}, x);
    layer.layer = 1;
    projected = linear(x, hidden_, inner + channels, norm(hidden_));
    const int scalars = linear(x, hidden_, 2 * heads, norm(hidden_));
    return linear(add(Opcode::kDeltaRule, inner, layer, projected, scalars), inner, hidden_, {}, x);
  }

  int add_experts(int x, int inner) {
    const Matrix* router = matrix(hidden_, 3);
    router->biases[1] = -100;  // So that rounding cannot change which two are chosen.
    const std::vector<Matrix> ups(3, *matrix(hidden_, inner, true));
    const std::vector<Matrix> downs(3, *matrix(inner, hidden_));
    const ExpertsLayer layer = {norm(hidden_), router, exact(ups), exact(downs), 2, true};
    x = add(Opcode::kAddExperts, hidden_, layer, x);
    return add(Opcode::kSigmoidGate, hidden_, SigmoidGate{1}, x, linear(x, hidden_, 1));
  }

  Context* context_;
  Format format_;
  int hidden_;
  bool sampled_only_ = false;
  std::vector<std::shared_ptr<void>> owned_;
  std::vector<Instruction> program_;
  StepArgs step_ = {};
};

void check(Context* context, Sizes sizes, Format format, bool recurrent) {
  Model model(context, sizes, format, recurrent);
  const std::vector<float> whole = model.run({{0, kLength, kLength}});
  std::fwrite(whole.data(), sizeof(float), whole.size(), stdout);

  const auto expect_the_same = [&](const std::vector<Chunk>& chunks) {
    std::vector<float> expected;
    for (const Chunk& chunk : chunks)
      expected.insert(expected.end(), whole.begin() + (chunk.end - chunk.logits) * sizes.hidden,
                      whole.begin() + chunk.end * sizes.hidden);
    if (model.run(chunks) == expected) return;
    std::fprintf(stderr, "The step from token %d differs at width %d.\n", chunks[0].start,
                 sizes.hidden);
    std::exit(1);
  };
  model.copy_out_and_in(0);
  int start = 0;
  for (int rows = 1; rows <= 14; start += rows++) expect_the_same({{start, start + rows, rows}});
  expect_the_same({{start, 255, 0}});
  expect_the_same({{255, 256, 1}});
  model.copy_out_and_in(256);
  if (recurrent) return expect_the_same({{256, kLength, 3}});
  expect_the_same({{256, 257, 1}, {256, 273, 2, 1}, {256, 257, 1, 2}});
  expect_the_same({{257, 258, 1}, {273, kLength, 17, 1}, {257, 258, 1, 2}});
}

// Eight sequences, of which the odd ones share two blocks, and the even ones none.
void check_that_a_prefix_is_read_once() {
  constexpr int kWidth = 2 * kBlockPages + 1;
  int32_t positions[8], sequences[8], tables[8][kWidth];
  for (int i = 0; i < 8; i++) {
    positions[i] = 2 * kBlockTokens + i, sequences[i] = i;
    std::iota(tables[i], tables[i] + kWidth, (i % 2 ? 3 : i) * kWidth);
    tables[i][kWidth - 1] = 1000 + i;
  }
  const Partition partition({positions, sequences, 8},
                            {{}, 1, 9, 3, 64, INT32_MAX, kWidth, tables[0]});
  if (partition.pieces.size() == 4 * 3 + 2 + 4) return;
  std::fprintf(stderr, "A step reads %zu blocks.\n", partition.pieces.size());
  std::exit(1);
}

int main(int, char** arguments) {
  check_that_a_prefix_is_read_once();
  Context* context = create_context(std::atoi(arguments[1]));
  check(context, {33, 70, 3, 1, 64, 21, 0}, Format::kPlain, false);
  check(context, {7, 5, 2, 2, 6, 1, 5}, Format::kPlain, true);
  check(context, {100, 31, 1, 1, 80, 270, 0}, Format::kInt8, false);
  check(context, {65, 130, 4, 2, 18, 16, 70}, Format::kMxfp4, true);
  check(context, {40, 33, 2, 1, 16, 30, 0}, Format::kFp8, false);
  destroy_context(context);
}
