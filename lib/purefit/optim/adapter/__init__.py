"""Any of torch's optimizers and schedulers as a pure optimizer, which steps a new copy of them each time."""
