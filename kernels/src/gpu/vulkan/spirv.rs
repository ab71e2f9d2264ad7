//! The compiled kernels. vulkan/compile.py writes them.

use crate::Format;
use crate::gpu::driver::KernelName;

macro_rules! kernels {
    ($($folder:ident: $($name:ident)*;)*) => {
        fn find(name: KernelName) -> Option<&'static [u8]> {
            match name {
                $($((stringify!($folder), stringify!($name)) => Some(include_bytes!(concat!(
                    "../../../vulkan/spirv/", stringify!($folder), ".", stringify!($name), ".spv"
                ))),)*)*
                _ => None,
            }
        }
    };
}

kernels! {
    matvec: matvec;
    matmul: matmul matmul_cooperative;
    matmul_exact: matmul;
    rows: add_bias copy gather layer_norm match_streams merge_splits norm_rope place_heads quantize resize_heads rms_norm
        rope step;
    routing: list_members route sum_experts;
    recurrent: pool_blocks recur remember replay_histories replay_recurrences;
    select: choose_blocks score_blocks store_index_keys;
    streams: read_streams weigh_streams write_streams;
    kv: attend store;
    latent: attend store;
}

/// The modules of all weight types are the same code, and so are those of all KV types: a launch's constants tell them apart.
pub(super) fn of((module, name): KernelName) -> Vec<u32> {
    let folder = match module {
        _ if module.starts_with("Kv") => "kv",
        _ if module.starts_with("Latent") => "latent",
        _ if Format::from_name(module).is_some() => "matmul",
        _ => module,
    };
    let bytes = find((folder, name)).expect("there is such a kernel");
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}
