// Memory that is reused from step to step, since fresh pages cost a fault each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace embag {

// Aligned to a cache line and uninitialised; null if there is no memory.
void* Allocate(size_t bytes);
void Release(void* memory);

template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) : data_(static_cast<T*>(Allocate(size * sizeof(T)))) {
    if (!data_) throw std::bad_alloc();
  }

  T* get() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  struct Releaser {
    void operator()(T* memory) const { Release(memory); }
  };
  std::unique_ptr<T, Releaser> data_;
};

// `size` values for each worker, with no cache line shared between two.
template <typename T>
class PerWorker {
 public:
  PerWorker(int workers, int64_t size) : stride_((size + 63) / 64 * 64), all_(workers * stride_) {}

  T* operator[](int worker) const { return all_.get() + worker * stride_; }

 private:
  int64_t stride_;
  Buffer<T> all_;
};

}  // namespace embag
