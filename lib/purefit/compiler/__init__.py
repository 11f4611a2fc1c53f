"""The compiler behind `pf.jit`: trace, guard, rewrite, lower, run. docs/architecture.md is its map."""
