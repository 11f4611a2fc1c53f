// The smoothed cross-entropy of each row of logits, whose gradient is then written over them.
// A row whose label is negative is ignored. Other labels must be below `classes`.

extern "C" void cross_entropy(Element* logits, const int64_t* labels, float* losses, int64_t rows,
                              int64_t classes, float smoothing) {
  const float floor = smoothing / classes,
              peak = 1 - smoothing;  // the target is `floor` everywhere, plus `peak`
#pragma omp parallel if (rows >= LEAST_SHARED_ROWS)
  {
    Scratch weights(classes);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
      Element* line = logits + row * classes;
      const int64_t label = labels[row];
      if (label < 0) {
        std::fill_n(line, classes, Element(0));
        losses[row] = 0;
        continue;
      }
      const auto [top, total, sum] = exponentiate(weights, line, classes);
      losses[row] = std::log(total) + (top - peak * float(line[label]) - (smoothing ? floor * sum : 0));
      const Vector share(1 / total), shift(-floor);
      each_vector(classes, [&](int64_t at, int64_t count) {
        store(line + at, at::vec::fmadd(load(weights + at), share, shift), count);
      });
      line[label] = Element(weights[label] / total - floor - peak);
    }
  }
}
