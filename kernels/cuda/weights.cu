// The kernels of one weight format. Each format is a module of its own, so the driver compiles only those in use.
#include "matmul.cuh"
#include "matvec.cuh"

KERNEL(matvec, MATVEC_THREADS, 4, Product p) { matvec<VARIANT>(p); }
KERNEL(matmul, MATMUL_THREADS, 2, Product p) { matmul<VARIANT>(p); }
