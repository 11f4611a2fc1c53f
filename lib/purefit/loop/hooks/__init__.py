"""The events of a run, and the hooks that come with the library. `pf.hooks` lists the public ones."""
