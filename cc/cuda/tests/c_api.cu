// The kernels behind a C interface, for tests/cuda/cuda_driver.py, which has the same structs. Each
// call uses the default stream, and returns null or an error's text.
#include <memory>

#include "cc/cuda/kernels.h"
#include "cc/cuda/launch.cuh"

#define EMBAG_EXPORT extern "C" __attribute__((visibility("default")))

namespace embag::gpu {

struct TableFields {
  int64_t rows, width, storage, combiner, padding, skip_out_of_range, scale_by_frequency;
  int64_t slot_width, round_sums;
  double max_norm, norm_type;
  void* data;
  float* slots[kMaxSlots];
};

struct FeatureFields {
  int64_t table, count, wide, bags;
  void* ids;
  int64_t* splits;
  float *weights, *values, *divisors;
  int32_t* winners;
  float* upstream;
};

struct BatchFields {
  int64_t table_count, feature_count;
  TableFields* tables;
  FeatureFields* features;
};

namespace {

struct Arguments {
  explicit Arguments(const BatchFields& fields) {
    for (int64_t i = 0; i < fields.table_count; ++i) {
      const TableFields& t = fields.tables[i];
      batch.tables.push_back({"table", t.data, t.rows, t.width, static_cast<Storage>(t.storage),
                              t.padding, t.skip_out_of_range != 0, t.scale_by_frequency != 0,
                              t.max_norm, t.norm_type});
      states.push_back({{t.slots[0], t.slots[1], t.slots[2]}, t.slot_width, t.round_sums != 0});
    }
    for (int64_t i = 0; i < fields.feature_count; ++i) {
      const FeatureFields& f = fields.features[i];
      const Ids ids = {f.ids, f.count, f.wide != 0};
      const auto combiner = static_cast<Combiner>(fields.tables[f.table].combiner);
      batch.features.push_back(
          {"ids", static_cast<int>(f.table), ids, f.splits, f.bags, f.weights, combiner});
      outputs.push_back({f.values, f.divisors, f.winners});
      upstreams.push_back({f.upstream, f.divisors, f.winners});
    }
  }

  Batch<float> batch;
  std::vector<TableState<float>> states;
  std::vector<Pooled<float>> outputs;
  std::vector<Upstream<float>> upstreams;
};

struct Freer {
  void operator()(void* memory) const { cudaFreeAsync(memory, nullptr); }
};

template <typename Body>
const char* Caught(const Body& body) {
  static thread_local Error error;
  try {
    error = body();
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  return error ? error->c_str() : nullptr;
}

// Each piece of scratch is an allocation of its own, so that a sanitizer knows its bounds.
template <typename Body>
const char* Run(const BatchFields* fields, const Body& body) {
  std::vector<std::unique_ptr<void, Freer>> scratch;
  const auto allocate = [&](size_t bytes) {
    void* memory;
    Check(cudaMallocAsync(&memory, bytes, nullptr));
    return scratch.emplace_back(memory).get();
  };
  return Caught([&] { return body(Arguments(*fields), Stream(nullptr, allocate)); });
}

}  // namespace

// Keeps freed scratch for the next call, as TensorFlow does, and gives the memory's peak bandwidth.
EMBAG_EXPORT const char* embag_start(double* bytes_per_second) {
  return Caught([&] {
    int device, kilohertz, bits;
    cudaMemPool_t pool;
    uint64_t everything = UINT64_MAX;
    Check(cudaGetDevice(&device));
    Check(cudaDeviceGetDefaultMemPool(&pool, device));
    Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
    Check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device));
    Check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device));
    *bytes_per_second = 2e3 * kilohertz * bits / 8;  // two transfers a clock
    return Error();
  });
}

EMBAG_EXPORT const char* embag_pool(const BatchFields* fields, bool strict_divisors, bool zeros) {
  return Run(fields, [&](const Arguments& a, const Stream& stream) {
    return Pool(a.batch, a.outputs, {strict_divisors, zeros}, stream);
  });
}

EMBAG_EXPORT const char* embag_table_gradient(const BatchFields* fields,
                                              void (*allocate)(int64_t count, Slices* slices)) {
  return Run(fields, [&](const Arguments& a, const Stream& stream) {
    const auto slices_for = [&](int64_t count) {
      Slices slices = {};
      allocate(count, &slices);
      return slices;
    };
    return TableGradient(a.batch, a.upstreams, a.batch.tables[0].storage, slices_for, stream);
  });
}

EMBAG_EXPORT const char* embag_weight_gradients(const BatchFields* fields, float* gradients) {
  return Run(fields, [&](const Arguments& a, const Stream& stream) {
    return WeightGradients(a.batch, a.upstreams[0], gradients, stream);
  });
}

EMBAG_EXPORT const char* embag_update(const BatchFields* fields, int rule, const float* settings,
                                      int number) {
  return Run(fields, [&](const Arguments& a, const Stream& stream) {
    Step<float> step = {static_cast<Rule>(rule), {settings[0], settings[1]}, number};
    std::copy_n(settings + 2, kRules[rule].settings, step.settings.own);
    step.settings.penalty = settings[2 + kRules[rule].settings];
    return Update(a.batch, a.upstreams, a.states, step, stream);
  });
}

}  // namespace embag::gpu
