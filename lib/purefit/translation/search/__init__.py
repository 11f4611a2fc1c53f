"""Beam search and sampling, with a cache of keys and values.

`beams` and `sampling` choose tokens, and `decoding` keeps what they have read. A `network` does the
arithmetic: `runtime` by ONNX Runtime on the CPU, and `eager` by torch anywhere else. The rules of beam search
are in `beam_step`, which `beams` runs for a batch, and `alone` for one sentence inside the runtime.
"""
