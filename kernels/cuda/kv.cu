// The kernels of one KV type.
#include "attention.cuh"

KERNEL(store, 32, 1, Attention a) { store<VARIANT>(a); }
KERNEL(attend_64, 128, 1, Attention a) { attend<VARIANT, 64, false>(a); }
KERNEL(attend_128, 128, 1, Attention a) { attend<VARIANT, 128, false>(a); }
KERNEL(attend_256, 128, 1, Attention a) { attend<VARIANT, 256, false>(a); }
KERNEL(attend_sparse_64, 128, 1, Attention a) { attend<VARIANT, 64, true>(a); }
KERNEL(attend_sparse_128, 128, 1, Attention a) { attend<VARIANT, 128, true>(a); }
KERNEL(attend_sparse_256, 128, 1, Attention a) { attend<VARIANT, 256, true>(a); }
KERNEL(attend_plain, 32, 1, Attention a) { attend_plain<VARIANT, 512>(a); }
