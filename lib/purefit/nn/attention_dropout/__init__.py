"""torch's `scaled_dot_product_attention` with dropout, whose mask is that of `pf.random.dropout`.

torch's fused kernels take their masks from its generator. To seed that from a key, the host would have to
wait for the key, a step could be no CUDA graph, and `vmap` and the CPU would get other masks.
"""
