"""CPU kernels for what neither Inductor nor torch does fast. Each has an equal in plain torch."""
