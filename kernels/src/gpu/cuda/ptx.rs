//! The compiled kernels. cuda/build.py writes them.

macro_rules! modules {
    ($($name:ident)*) => {
        pub(super) fn of(module: &str) -> &'static str {
            match module {
                $(stringify!($name) => include_str!(concat!("../../../cuda/ptx/", stringify!($name), ".ptx")),)*
                _ => panic!("there is no module {module}"),
            }
        }
    };
}

modules! {
    rows recurrent routing select probes KvF32 KvF16 KvInt8
    F32 F16 BF16 Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_0 MXFP4 IQ4_NL IQ4_XS Q6_K Q5_K Q4_K Q3_K Q2_K
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
}
