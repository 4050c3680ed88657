// Every id gets an entry. Its key is its row, counted through all the tables, with one spare row
// after each table for the ids that are left out. So after the sort each table's entries fill a
// range that the host knows, with those left out at its end.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cc/core/checks.h"
#include "cc/cuda/group.cuh"

namespace embag::gpu {
namespace {

struct Entries {
  uint64_t* keys;
  int32_t* uses;  // indices
};

struct FeatureJob {
  FeatureView feature;
  int32_t number, first_use;
  uint64_t first_key;  // of its table
};

struct TableJob {
  Groups groups;
  uint64_t first_key, spare_key;
  const uint64_t* keys;  // [groups.ids], sorted
  int32_t* runs;         // [groups.ids]: how many runs of equal keys have begun, in any table
};

__global__ void __launch_bounds__(kBlock)
    FillEntries(const FeatureJob* jobs, Entries entries, Use* uses, Faults* faults) {
  const FeatureJob& job = jobs[blockIdx.y];
  const FeatureView& feature = job.feature;
  const Team team(1);
  for (int64_t i = team.first_item(); i < feature.ids.size; i += team.item_step()) {
    const int64_t id = feature.Id(i), use = job.first_use + i;
    const IdKind kind = feature.Kind(id);
    if (kind == IdKind::kBad) faults->bad_id = 1;
    entries.keys[use] = job.first_key + (kind == IdKind::kKept ? id : feature.rows);
    entries.uses[use] = use;
    if (faults->bad_splits) continue;
    uses[use] = {job.number, static_cast<int32_t>(feature.splits.BagOf(i)), static_cast<int32_t>(i),
                 feature.Weight(i)};
  }
}

__device__ bool BeginsRun(const TableJob& job, int64_t i) {
  return i == 0 || job.keys[i] != job.keys[i - 1];
}

__global__ void __launch_bounds__(kBlock) MarkRuns(const TableJob* jobs) {
  const TableJob& job = jobs[blockIdx.y];
  const Team team(1);
  for (int64_t i = team.first_item(); i < job.groups.ids; i += team.item_step()) {
    job.runs[i] = BeginsRun(job, i);
  }
}

__global__ void __launch_bounds__(kBlock) WriteGroups(const TableJob* jobs, const Faults* faults) {
  if (faults->bad_splits || faults->bad_id) return;
  const TableJob& job = jobs[blockIdx.y];
  const Groups& groups = job.groups;
  const Team team(1);
  for (int64_t i = team.first_item(); i < groups.ids; i += team.item_step()) {
    if (job.keys[i] == job.spare_key) return;
    const int64_t run = job.runs[i] - job.runs[0];
    if (BeginsRun(job, i)) {
      groups.rows[run] = job.keys[i] - job.first_key;
      groups.starts[run] = i;
    }
    if (i + 1 == groups.ids || job.keys[i + 1] == job.spare_key) {
      *groups.count = run + 1;
      groups.starts[run + 1] = i + 1;
    }
  }
}

// CUB's calls are made twice: once to learn their scratch's size, and once to work.
template <typename Call>
void WithScratch(const Stream& stream, const Call& call) {
  size_t bytes = 0;
  Check(call(nullptr, bytes));
  Check(call(stream.New<char>(std::max<size_t>(bytes, 1)), bytes));
}

void Sort(Entries from, Entries to, int size, uint64_t end_key, const Stream& stream) {
  int bits = 1;
  while (end_key >> bits) ++bits;
  WithScratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, from.keys, to.keys, from.uses, to.uses,
                                           size, 0, bits, HandleOf(stream));
  });
}

void Accumulate(int32_t* values, int size, const Stream& stream) {
  WithScratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, size, HandleOf(stream));
  });
}

}  // namespace

Error GroupByRow(const Batch<float>& batch, const Stream& stream, Grouped* grouped) {
  if (Error error = CheckSizes(batch)) return error;
  const size_t tables = batch.tables.size();
  std::vector<int64_t> ids(tables);
  int64_t size = 0;
  for (const Feature<float>& feature : batch.features) {
    ids[feature.table] += feature.ids.size;
    size += feature.ids.size;
  }
  if (size > kMaxIds) {
    return Text("The tables are given ", size, " ids in all, but on a GPU a call takes ", kMaxIds,
                ". Use smaller batches.");
  }
  const Entries unsorted = {stream.New<uint64_t>(size), stream.New<int32_t>(size)};
  const Entries sorted = {stream.New<uint64_t>(size), stream.New<int32_t>(size)};
  Use* const uses = stream.New<Use>(size);
  int32_t* const runs = stream.New<int32_t>(size);
  int64_t* const counts = stream.Upload(std::vector<int64_t>(tables));

  std::vector<TableJob> table_list;
  uint64_t key = 0;
  for (size_t t = 0, first = 0; t < tables; first += ids[t++]) {
    const int64_t rows = batch.tables[t].rows, most_rows = std::min(rows, ids[t]);
    grouped->tables.push_back({ids[t], most_rows, counts + t, stream.New<int64_t>(most_rows),
                               stream.New<int64_t>(most_rows + 1), sorted.uses + first, uses});
    table_list.push_back({grouped->tables[t], key, key + rows, sorted.keys + first, runs + first});
    key += rows + 1;
  }
  std::vector<FeatureJob> feature_list;
  int32_t first_use = 0;
  for (const Feature<float>& feature : batch.features) {
    feature_list.push_back({FeatureView(feature, batch.tables[feature.table]),
                            static_cast<int32_t>(feature_list.size()), first_use,
                            table_list[feature.table].first_key});
    first_use += feature.ids.size;
  }

  const Jobs feature_jobs(std::move(feature_list), stream);
  const Jobs table_jobs(std::move(table_list), stream);
  Faults* const faults = CheckSplits(feature_jobs, stream);
  grouped->faults = faults;
  if (size == 0) return {};
  const auto for_ids = [](const FeatureJob& job) { return job.feature.ids.size; };
  const auto for_entries = [](const TableJob& job) { return job.groups.ids; };
  feature_jobs.Launch(FillEntries, for_ids, unsorted, uses, faults);
  Sort(unsorted, sorted, size, key, stream);
  table_jobs.Launch(MarkRuns, for_entries);
  Accumulate(runs, size, stream);
  table_jobs.Launch(WriteGroups, for_entries, faults);
  return {};
}

}  // namespace embag::gpu
