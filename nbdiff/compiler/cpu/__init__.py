"""The passes that know the CPU: chunks for its threads and caches, vector instructions, and LLVM."""
