#include "cc/core/update.h"

#include "cc/core/hashed_gradients.h"
#include "cc/tests/reference.h"

namespace embag {
namespace {

using reference::Real;

constexpr int kRuleCount = std::size(kRules);

// A rule, its settings and its slots, on a copy of a case's tables.
template <typename A>
struct Trainer {
  Trainer(const Case<A>& test, Rule rule) : batch(test.batch), data(test.data) {
    step.rule = rule, step.number = 3, step.seed = 11;
    step.settings = {A(0.25), A(0.125), {A(0.5), A(0.1), A(0.01), A(0.02)}};
    step.settings.penalty = data.size() % 2 ? A(0.375) : 0;
    Random random(0);
    for (size_t t = 0; t < data.size(); ++t) {
      Table& table = batch.tables[t];
      table.data = data[t].data();
      TableState<A>& state = states.emplace_back();
      state.slot_width = rule == Rule::kRowwiseAdagrad ? 1 : table.width;
      for (int s = 0; s < kRules[static_cast<int>(rule)].slots; ++s) {
        slots.push_back(random.Values<A>(table.rows * state.slot_width, 0.1, 1));
        state.slots[s] = slots.back().data();
      }
    }
  }

  void Run(const std::vector<Upstream<A>>& upstreams, const Threads& threads = {}) {
    CHECK(!Update(batch, upstreams, states, step, threads));
  }

  bool SameBitsAs(const Trainer& other) const {
    return data == other.data &&
           std::equal(slots.begin(), slots.end(), other.slots.begin(), SameBits<A>);
  }

  Batch<A> batch;
  std::deque<std::vector<char>> data;
  std::deque<std::vector<A>> slots;
  std::vector<TableState<A>> states;
  Step<A> step;
};

// The published rules. `own` is as rules.h lays it out, and `s` are the value's slots.
template <typename A>
Real Moved(const Step<A>& step, Real w, Real g, Real mean_square, Real (&s)[kMaxSlots]) {
  const Real rate = step.settings.rate;
  const A* const own = step.settings.own;
  w *= 1 - rate * step.settings.decay;
  switch (step.rule) {
    case Rule::kSgd:
      return w - rate * g;
    case Rule::kMomentum:
    case Rule::kNesterov:
      s[0] = own[0] * s[0] - rate * g;
      return step.rule == Rule::kMomentum ? w + s[0] : w + own[0] * s[0] - rate * g;
    case Rule::kAdagrad:
      s[0] += g * g;
      return w - rate * g / std::sqrt(s[0] + own[0]);
    case Rule::kRowwiseAdagrad:
      s[0] += mean_square;
      return w - rate * g / (std::sqrt(s[0]) + own[0]);
    case Rule::kAdam:
    case Rule::kAmsgrad:
      s[0] = (1 - Real(own[1])) * s[0] + own[1] * g;
      s[1] = (1 - Real(own[2])) * s[1] + own[2] * g * g;
      s[2] = step.rule == Rule::kAmsgrad ? std::max(s[1], s[2]) : s[1];
      return w - own[0] * s[0] / (std::sqrt(s[2]) + own[3]);
    case Rule::kFtrl:
      const Real before = std::pow(s[0], own[0]), after = std::pow(s[0] += g * g, own[0]);
      s[1] += g + 2 * own[3] * w - (after - before) / rate * w;
      if (std::abs(s[1]) <= own[1]) return 0;
      return (std::copysign(Real(own[1]), s[1]) - s[1]) / (after / rate + 2 * own[2]);
  }
  return NAN;
}

template <typename A>
void CheckRow(const Trainer<A>& before, const Trainer<A>& after, int t, int64_t row,
              std::vector<Real> gradient) {
  const Table& table = before.batch.tables[t];
  const int slots = kRules[static_cast<int>(before.step.rule)].slots;
  const int64_t slot_width = before.states[t].slot_width;
  const auto value = [&](const Trainer<A>& trainer, int64_t c) {
    return reference::Decode(table.storage, &trainer.data[t][row * table.row_bytes()], table.width,
                             c);
  };
  // Stochastic rounding takes either neighbour.
  const Real last_bit = table.storage == Storage::kFloat16    ? 0x1p-10
                        : table.storage == Storage::kBfloat16 ? 0x1p-7
                                                              : 0;
  const bool touched = std::any_of(gradient.begin(), gradient.end(), [](Real g) { return g != 0; });
  for (int64_t c = 0; c < table.width; ++c) {
    gradient[c] += before.step.settings.penalty * value(before, c);
  }
  Real mean_square = 0;
  for (const Real g : gradient) mean_square += g * g / table.width;
  for (int64_t c = 0; c < table.width; ++c) {
    const int64_t at = row * slot_width + c % slot_width;
    Real state[kMaxSlots] = {}, w = value(before, c);
    for (int s = 0; s < slots; ++s) state[s] = before.states[t].slots[s][at];
    if (touched) w = Moved(before.step, w, gradient[c], mean_square, state);
    const Real slack =
        touched * 64 * std::numeric_limits<A>::epsilon() * (1 + std::abs(gradient[c]));
    CHECK(std::abs(value(after, c) - w) <= slack + touched * last_bit * std::abs(w), "table ", t,
          " row ", row, ": ", value(after, c), " is not ", w);
    for (int s = 0; s < slots; ++s) {
      CHECK(std::abs(after.states[t].slots[s][at] - state[s]) <= slack * (1 + std::abs(state[s])),
            "table ", t, " row ", row, " slot ", s);
    }
  }
}

template <typename A>
void CheckRule(Case<A>& test, Rule rule) {
  CHECK(!test.Forward());
  const std::vector<Slices> slices = test.Gradients(kStorageOf<A>);
  const Trainer<A> before(test, rule);
  Trainer<A> after(test, rule);
  after.Run(test.Upstreams());
  for (size_t t = 0; t < slices.size(); ++t) {
    const Table& table = test.batch.tables[t];
    reference::Rows gradient(table.rows, std::vector<Real>(table.width));
    int64_t at = 0;
    for (const int64_t row : slices[t].rows) {
      for (Real& g : gradient[row]) g = reference::Load<A>(slices[t].values.data(), at++);
    }
    for (int64_t row = 0; row < table.rows; ++row) CheckRow(before, after, t, row, gradient[row]);
    Digest(after.data[t]);
  }
}

// As the optimizers do when a gradient is not fused: the stored slices become bags of one id.
template <typename A>
void UpdateInTwoSteps(const Case<A>& test, Trainer<A>& trainer) {
  Case<A> second(0);
  for (size_t t = 0; t < trainer.data.size(); ++t) {
    const Table& table = trainer.batch.tables[t];
    const Slices slices = test.Gradients(table.storage)[t];
    second.batch.tables.push_back(MakeTable(table.rows, table.width, table.storage));
    second.batch.tables[t].data = table.data;
    Bags bags = {slices.rows};
    for (size_t i = 0; i < slices.rows.size(); ++i) bags.splits.push_back(i + 1);
    second.AddFeature(t, bags);
    second.outputs.emplace_back();
    int64_t at = 0;
    for (A& g : second.upstream_values[t])
      g = reference::Decode(table.storage, slices.values.data(), 0, at++);
  }
  trainer.batch = second.batch;
  trainer.Run(second.Upstreams());
}

// Seven cases in a row take a rule, so that each meets every storage type and combiner.
Rule NextRule(int& cases) { return static_cast<Rule>(cases++ / 7 % kRuleCount); }

TEST(EachRuleMovesTheTouchedRowsAlone) {
  int cases = 0;
  ForDrawnCases(42, true, [&](auto& test) { CheckRule(test, NextRule(cases)); });
  CHECK(cases >= 7 * kRuleCount);
}

TEST(WideRowsAreUpdatedInShorterBlocks) {
  for (const int64_t width : {300, 3000}) {
    for (const Rule rule : {Rule::kAdagrad, Rule::kRowwiseAdagrad}) {
      Case<float> test(0);
      test.AddTable(MakeTable(20, width));
      test.AddFeature(0, {{0, 1, 2, 3, 5, 8, 13, 13, 17, 19}, {0, 4, 10}});
      CheckRule(test, rule);
    }
  }
}

TEST(FusingAndThreadsChangeNoBit) {
  int cases = 0;
  ForDrawnCases(42, true, [&](auto& test) {
    CHECK(!test.Forward());
    const Rule rule = NextRule(cases);
    Trainer stepwise(test, rule);
    UpdateInTwoSteps(test, stepwise);
    for (const int count : {1, 5}) {
      Trainer fused(test, rule);
      for (auto& state : fused.states) state.round_sums = true;
      fused.Run(test.Upstreams(), TestThreads(count));
      CHECK(fused.SameBitsAs(stepwise), kRules[static_cast<int>(rule)].name, " on ", count);
    }
  });
}

TEST(HashingGivesTheBitsOfSorting) {
  int cases = 0;
  for (const int64_t width : {3, 8, 16, 20, 32}) {
    for (const int64_t rows : {40, 9000}) {  // with a cell for each row, and with collisions
      Case<float> test(cases);
      Table table = MakeTable(rows, width);
      table.padding = cases % 2 ? 5 : -1, table.skip_out_of_range = cases % 3 == 0;
      for (const Shape shape : {Shape::kHot, Shape::kFew, Shape::kMany}) {
        const int t = shape == Shape::kFew ? 0 : test.AddTable(table);
        const Bags bags = RandomBags(table, shape, cases % 4 != 0, test.random);
        const auto weights = test.random.Values<float>(bags.ids.size() * (cases % 2), 0.5, 2);
        test.AddFeature(t, bags, weights, cases % 5 != 1, t ? Combiner::kMean : Combiner::kSum);
      }
      CHECK(!test.Forward());
      CHECK(!TablesToHash(test.batch, Threads()).empty());
      const Rule rule = static_cast<Rule>(cases++ % kRuleCount);
      Trainer sorted(test, rule), hashed(test, rule);
      UpdateInTwoSteps(test, sorted);
      hashed.Run(test.Upstreams(), TestThreads(cases % 3 + 1));
      CHECK(hashed.SameBitsAs(sorted), "width ", width, ", ", rows, " rows");
      CheckRule(test, rule);
    }
  }
}

TEST(ARowWhoseGradientsCancelIsUntouched) {
  for (int rule = 0; rule < kRuleCount; ++rule) {
    Case<float> test(0);
    test.AddTable(MakeTable(3, 19));
    test.AddFeature(0, {{1, 1}, {0, 2}}, {0.5, -0.5});
    CHECK(!test.Forward());
    Trainer<float> trainer(test, static_cast<Rule>(rule));
    trainer.Run(test.Upstreams());
    CHECK(trainer.SameBitsAs({test, static_cast<Rule>(rule)}), kRules[rule].name);
  }
}

TEST(ABadIdInTheLastFeatureChangesNoTable) {
  // The ids of a narrow table are hashed, and those of a wide one sorted.
  for (const auto& widths : {std::vector{32, 32}, {32, 100}, {100, 32}, {100, 100}}) {
    Case<float> test(0);
    for (const int t : {0, 1}) {
      test.AddTable(MakeTable(50, widths[t]));
      Bags bags = RandomBags(test.batch.tables[t], Shape::kMany, false, test.random);
      bags.ids.back() = 49 + t;
      test.AddFeature(t, bags);
      test.outputs.emplace_back();
    }
    Trainer<float> trainer(test, Rule::kAdam);
    CHECK(Update(trainer.batch, test.Upstreams(), trainer.states, trainer.step, TestThreads(3)));
    CHECK(trainer.SameBitsAs({test, Rule::kAdam}));
  }
}

}  // namespace
}  // namespace embag
