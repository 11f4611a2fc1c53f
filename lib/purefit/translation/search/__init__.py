"""Beam search and sampling, with a cache of keys and values.

`beams` and `sampling` choose tokens, and `decoding` keeps what they have read. A `network` does the
arithmetic: `runtime` by ONNX Runtime on the CPU, and `eager` by torch anywhere else.
"""
