// What the kernels share: arithmetic in float32, on the widest vectors that the CPU has.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <memory>
#include <utility>
#include <vector>

using Vector = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vector::size();

// The lanes past `count` are zero.
template <typename Stored>
C10_ALWAYS_INLINE Vector load(const Stored* from, int64_t count = LANES) {
  return at::vec::convert<float>(at::vec::Vectorized<Stored>::loadu(from, count));
}

template <typename Stored>
C10_ALWAYS_INLINE void store(Stored* to, Vector values, int64_t count = LANES) {
  at::vec::convert<Stored>(values).store(to, count);
}

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
C10_ALWAYS_INLINE void store(at::BFloat16* to, Vector values,
                             int64_t count = LANES) {  // ATen rounds in software
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(_mm512_cvtneps_pbh(values)));
}
#endif

// For x <= 0, to a few units in the last place. It may turn NaN into a number.
C10_ALWAYS_INLINE Vector fast_exp(Vector x) {
#ifdef CPU_CAPABILITY_AVX512  // as 2^n exp(rest), with an instruction that ATen's does not use
  const Vector n = (x * Vector(float(M_LOG2E))).round(), rest = at::vec::fmadd(n, Vector(float(-M_LN2)), x);
  Vector series(1.f / 720);
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = at::vec::fmadd(series, rest, Vector(term));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, Vector(-126.f), _CMP_GT_OQ), series,
                                n);  // no subnormals
#else
  return x.exp_u20();
#endif
}

// Calls `visit(start, count)` for each vector of a row. Only the last has a count that is not constant.
template <typename Visit>
C10_ALWAYS_INLINE void each_vector(int64_t length, Visit visit) {
  int64_t start = 0;
  for (; start + LANES <= length; start += LANES) visit(start, LANES);
  if (start < length) visit(start, length - start);
}

inline int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Floats that are aligned for vectors.
class Scratch {
  int64_t size_;
  std::unique_ptr<float, decltype(&std::free)> data_;

 public:
  explicit Scratch(int64_t size)
      : size_(round_up(size + 1, 16)),
        data_(static_cast<float*>(std::aligned_alloc(64, size_ * sizeof(float))), std::free) {}
  operator float*() { return data_.get(); }
  void clear() { std::fill_n(data_.get(), size_, 0.f); }
};

inline float sum_of(Vector lanes) { return at::vec::vec_reduce_all<float>(std::plus<Vector>(), lanes); }
