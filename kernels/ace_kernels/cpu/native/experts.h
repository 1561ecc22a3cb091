// A mixture of experts: the router, each expert's two multiplies over its rows, and the sum.
//
// A row's experts are summed in the order of their logits, so no result depends on other rows.
#pragma once

#include <numeric>
#include <vector>

#include "linear.h"

class Mixture {
 public:
  // A pair is a row with one of its experts. Pairs are grouped by expert for the multiplies.
  struct Pair {
    int expert;
    float share;
    int place;  // Among all pairs, once they are grouped.
  };

  struct Memory {
    Scratch<float> logits, activated, outputs;
    Scratch<Pair> pairs;
    Linear::Memory router;  // It keeps the encoded rows, for the experts.
    Scratch<int> sources;  // The row at each place.
  };

  Mixture(const ExpertsLayer& layer, const float* input, float* out, int rows, Memory& memory)
      : layer_(layer),
        input_(input),
        out_(out),
        rows_(rows),
        experts_(layer.router->outputs),
        width_(layer.down->outputs),
        inner_(layer.down->inputs),
        pair_count_(rows * layer.chosen),
        logits_(memory.logits.reserve(size_t{1} * rows * experts_)),
        activated_(memory.activated.reserve(pair_count_ * inner_)),
        outputs_(memory.outputs.reserve(pair_count_ * width_)),
        pairs_(memory.pairs.reserve(pair_count_)),
        sources_(memory.sources.reserve(pair_count_)),
        router_memory_(memory.router) {}

  void run(Threads& threads, Linear::Memory& memory) const {
    Linear router({layer_.router, layer_.norm, Gate::kSilu}, input_, nullptr, logits_, rows_);
    Linear::run(&router, 1, threads, router_memory_);
    threads.for_each(rows_, [&](int row) { choose(row); });

    const std::vector<int> starts = group_pairs();
    std::vector<Linear> ups, downs;
    for (int expert = 0; expert < experts_; expert++) {
      const int first = starts[expert], count = starts[expert + 1] - first;
      if (count == 0) continue;
      float* activated = activated_ + first * inner_;
      ups.emplace_back(Projection{layer_.gate_up + expert, {}, Gate::kSilu}, nullptr, nullptr,
                       activated, count);
      ups.back().pick_input(router, sources_ + first);
      downs.emplace_back(Projection{layer_.down + expert, {}, Gate::kSilu}, activated, nullptr,
                         outputs_ + first * width_, count);
    }
    Linear::run(ups.data(), ups.size(), threads, memory);
    Linear::run(downs.data(), downs.size(), threads, memory);
    threads.for_each(rows_, [&](int row) { add_outputs(row); });
  }

 private:
  // Of equal logits, the first expert's wins. A NaN gives NaN shares, and still a valid expert.
  void choose(size_t row) const {
    float* logits = logits_ + row * experts_;
    const float peak = *std::max_element(logits, logits + experts_);
    float total = 0;
    if (!layer_.renormalized)
      for (int expert = 0; expert < experts_; expert++) total += std::exp(logits[expert] - peak);
    Pair* pairs = pairs_ + row * layer_.chosen;
    for (int i = 0; i < layer_.chosen; i++) {
      float* best = std::max_element(logits, logits + experts_);
      pairs[i] = {static_cast<int>(best - logits), std::exp(*best - peak), 0};
      if (layer_.renormalized) total += pairs[i].share;
      *best = -INFINITY;
    }
    for (int i = 0; i < layer_.chosen; i++) pairs[i].share /= total;
  }

  // A counting sort. It returns where each expert's pairs start, and then their number.
  std::vector<int> group_pairs() const {
    std::vector<int> starts(experts_ + 1);
    for (size_t i = 0; i < pair_count_; i++) starts[pairs_[i].expert]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t i = pair_count_; i-- > 0;) {
      pairs_[i].place = --starts[pairs_[i].expert];
      sources_[pairs_[i].place] = i / layer_.chosen;
    }
    return starts;
  }

  void add_outputs(size_t row) const {
    const Pair* pairs = pairs_ + row * layer_.chosen;
    for (size_t at = 0; at < width_; at += kLanes) {
      Floats sum = load_within(input_ + row * width_, at, width_);
      for (int i = 0; i < layer_.chosen; i++) {
        const Floats output = load_within(outputs_ + pairs[i].place * width_, at, width_);
        sum = multiply_add(output, splat(pairs[i].share), sum);
      }
      store_within(out_ + row * width_, at, width_, sum);
    }
  }

  const ExpertsLayer& layer_;
  const float* const input_;
  float* const out_;
  const int rows_, experts_;
  const size_t width_, inner_, pair_count_;
  float *const logits_, *const activated_, *const outputs_;
  Pair* const pairs_;
  int* const sources_;
  Linear::Memory& router_memory_;
};
