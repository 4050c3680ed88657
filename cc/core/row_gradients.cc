#include "cc/core/row_gradients.h"

#include "cc/core/divisors.h"

namespace embag {
namespace {

constexpr int64_t kBlockValues = 2048;  // stays in the first-level cache

// The winners of a bag that shares a table with "max" bags, but has another combiner.
constexpr int32_t kEveryId = INT32_MIN;

}  // namespace

template <typename A>
Error RowGradients<A>::Prepare(const std::vector<Upstream<A>>& upstreams) {
  if (Error error = GroupByRow(batch_, threads_, &groups_)) return error;
  Join(upstreams);
  constexpr Storage kStorage = sizeof(A) == sizeof(float) ? Storage::kFloat32 : Storage::kFloat64;
  std::vector<int64_t> bags(groups_.size());
  for (const Feature<A>& feature : batch_.features) bags[feature.table] += feature.bags;
  for (size_t t = 0; t < groups_.size(); ++t) {
    const Groups<A>& groups = groups_[t];
    const int64_t width = batch_.tables[t].width;
    jobs_.push_back({reinterpret_cast<const char*>(joined_[t].values),
                     RowBytes(kStorage, joined_[t].stride), width, groups.bags.get(),
                     groups.weights.get(), groups.splits.get(), 0});
    summers_.emplace_back(kStorage, groups.weights.get() != nullptr, bags[t], width);
    plan_.Add(t, groups.splits.get(), groups.count, width);
  }
  return {};
}

template <typename A>
void RowGradients<A>::Join(const std::vector<Upstream<A>>& upstreams) {
  struct Part {
    size_t feature;
    int64_t bag, end_bag;
    int64_t first_bag, first_id;  // the feature's, among those of its table
  };
  const size_t tables = batch_.tables.size();
  std::vector<int64_t> features(tables), bags(tables), ids(tables);
  joined_.resize(tables);
  for (const Feature<A>& feature : batch_.features) {
    ++features[feature.table];
    joined_[feature.table].has_max |= feature.combiner == Combiner::kMax;
  }
  std::vector<Part> parts;
  int64_t bytes = 0;
  for (size_t f = 0; f < batch_.features.size(); ++f) {
    const Feature<A>& feature = batch_.features[f];
    const int t = feature.table;
    if (features[t] == 1 && !NeedsDividing(feature, upstreams[f])) {
      joined_[t].stride = StrideOf(upstreams[f], batch_.tables[t]);
      joined_[t].values = upstreams[f].values, joined_[t].winners = upstreams[f].winners;
      continue;
    }
    for (int64_t bag = 0; bag < feature.bags; bag += kTaskSize / 4) {
      parts.push_back({f, bag, std::min(bag + kTaskSize / 4, feature.bags), bags[t], ids[t]});
    }
    bags[t] += feature.bags, ids[t] += feature.ids.size;
    bytes += feature.bags * batch_.tables[t].width * sizeof(A);
  }
  for (size_t t = 0; t < tables; ++t) {
    if (bags[t] == 0) continue;
    const int64_t size = bags[t] * batch_.tables[t].width;
    joined_[t].stride = batch_.tables[t].width;
    joined_[t].values = (joined_[t].own_values = Buffer<A>(size)).get();
    if (!joined_[t].has_max) continue;
    joined_[t].winners = (joined_[t].own_winners = Buffer<int32_t>(size)).get();
  }
  threads_.Run(parts.size(), threads_.WorkersFor(bytes), [&](int64_t p, int) {
    const Part& part = parts[p];
    const int t = batch_.features[part.feature].table;
    const Table& table = batch_.tables[t];
    const Combiner combiner = batch_.features[part.feature].combiner;
    const Upstream<A>& from = upstreams[part.feature];
    const int64_t count = part.end_bag - part.bag, stride = StrideOf(from, table);
    const A* const rows = from.values + part.bag * stride;
    A* const out = &joined_[t].own_values[(part.first_bag + part.bag) * table.width];
    if (Divides(combiner)) {
      kernels_.divide(
          {out, rows, from.divisors + part.bag, table.width, count, table.width, stride});
    } else {
      for (int64_t k = 0; k < count; ++k)
        std::copy_n(rows + k * stride, table.width, out + k * table.width);
    }
    for (int64_t bag = part.bag; joined_[t].has_max && bag < part.end_bag; ++bag) {
      const int64_t at = bag * table.width, to = (part.first_bag + bag) * table.width;
      for (int64_t c = 0; c < table.width; ++c) {
        joined_[t].own_winners[to + c] = combiner != Combiner::kMax ? kEveryId
                                         : from.winners[at + c] < 0
                                             ? -1
                                             : from.winners[at + c] + part.first_id;
      }
    }
  });
}

template <typename A>
void RowGradients<A>::Sum(int table, const SumJob<A>& job, int64_t run, int64_t count,
                          A* out) const {
  if (!joined_[table].has_max) {
    return summers_[table](job, run, run + count, out);
  }
  for (int64_t k = 0; k < count; ++k) SumWinners(table, job, run + k, out + k * job.stride);
}

template <typename A>
void RowGradients<A>::SumWinners(int table, const SumJob<A>& job, int64_t run, A* out) const {
  const Joined& joined = joined_[table];
  const int64_t width = batch_.tables[table].width;
  std::fill_n(out, width, A(0));
  for (int64_t i = job.splits[run]; i < job.splits[run + 1]; ++i) {
    const A* const row = joined.values + job.rows[i] * joined.stride;
    const int32_t* const winners = joined.winners + job.rows[i] * width;
    const bool all_win = joined.own_winners.get() && winners[0] == kEveryId;
    const int32_t position = all_win ? kEveryId : groups_[table].positions[i];
    kernels_.add_if_won(out, row, job.weights ? job.weights[i] : 1, winners, position, width);
  }
}

template <typename A>
void RowGradients<A>::ScaleByFrequency(int table, int64_t index, A* sum) const {
  const A uses = groups_[table].splits[index + 1] - groups_[table].splits[index];
  kernels_.divide({sum, sum, &uses, batch_.tables[table].width});
}

template <typename A>
void RowGradients<A>::Store(const std::vector<void*>& outputs, Storage storage) const {
  ForEach([&](int t, Block block, const A* sums, A*) {
    const int64_t width = batch_.tables[t].width;
    char* const output = static_cast<char*>(outputs[t]) + block.first * RowBytes(storage, width);
    kernels_.store(storage, output, sums, block.count * width);
  });
}

template <typename A>
void RowGradients<A>::ForEach(const Visit& visit) const {
  const int workers = threads_.WorkersFor(plan_.bytes);
  const PerWorker<A> sums(workers, std::max(plan_.widest, kBlockValues));
  const PerWorker<A> spares(workers, plan_.widest);
  const Buffer<A> partials(plan_.partials);
  const auto finish = [&](int table, Block block, int worker) {
    for (int64_t k = 0; batch_.tables[table].scale_by_frequency && k < block.count; ++k) {
      ScaleByFrequency(table, block.first + k, sums[worker] + k * jobs_[table].stride);
    }
    visit(table, block, sums[worker], spares[worker]);
  };
  threads_.Run(plan_.tasks.size(), workers, [&](int64_t t, int worker) {
    const Task task = plan_.tasks[t];
    const int64_t piece_splits[] = {task.begin, task.end};
    SumJob<A> job = jobs_[task.owner];
    job.splits = task.piece < 0 ? job.splits + task.first_bag : piece_splits;
    job.end = task.end;
    if (task.piece >= 0) return Sum(task.owner, job, 0, 1, &partials[task.partial]);
    const int64_t most = std::clamp<int64_t>(kBlockValues / job.stride, 1, kBlockRows);
    for (int64_t first = task.first_bag; first < task.end_bag; first += most) {
      const int64_t count = std::min(most, task.end_bag - first);
      Sum(task.owner, job, first - task.first_bag, count, sums[worker]);
      finish(task.owner, {first, count, task.first_bag, task.end_bag}, worker);
    }
  });
  const int joiners = std::min(workers, threads_.WorkersFor(plan_.partials * sizeof(A)));
  threads_.Run(plan_.long_bags.size(), joiners, [&](int64_t b, int worker) {
    const LongBag& hot = plan_.long_bags[b];
    const int64_t width = batch_.tables[hot.owner].width;
    std::fill_n(sums[worker], width, A(0));
    for (int64_t piece = 0; piece < hot.pieces; ++piece) {
      kernels_.add(sums[worker], &partials[hot.partial + piece * width], 1, width);
    }
    finish(hot.owner, {hot.bag, 1, hot.bag, hot.bag + 1}, worker);
  });
}

template class RowGradients<float>;
template class RowGradients<double>;

}  // namespace embag
