"""What the compiler does for CPUs alone: its rules, its C++, and the caches of that."""
