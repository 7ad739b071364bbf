"""int8 kernels for x86 CPUs. They are generated as LLVM IR and compiled in process, so they need no C compiler."""
