//! The compiled kernels. cuda/build.py writes them.

macro_rules! modules {
    ($function:ident in $folder:literal: $($name:ident)*) => {
        fn $function(module: &str) -> Option<&'static str> {
            match module {
                $(stringify!($name) => Some(include_str!(concat!("../../../cuda/", $folder, stringify!($name), ".ptx"))),)*
                _ => None,
            }
        }
    };
}

modules! {
    for_turing in "ptx/":
    matvec matmul_exact rows recurrent routing select streams probes KvF32 KvF16 KvInt8 LatentF32 LatentF16 LatentInt8
    F32 F16 BF16 Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_0 MXFP4 IQ4_NL IQ4_XS Q6_K Q5_K Q4_K Q3_K Q2_K
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
}

modules! {
    for_ampere in "ptx/sm_80/":
    probes Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_0 MXFP4 IQ4_NL IQ4_XS Q6_K Q5_K Q4_K Q3_K Q2_K
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
}

pub(super) fn of(module: &str, capability: [usize; 2]) -> &'static str {
    let newer = for_ampere(module).filter(|_| capability >= [8, 0]);
    newer.or_else(|| for_turing(module)).expect("there is such a module")
}
