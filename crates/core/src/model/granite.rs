//! Granite: Llama, with or without experts, and with factors on its embeddings, residuals and logits.

use super::import::Names;
use super::{Family, Import, llama};
use crate::store::Error;

pub const MOE: Family =
    Family { gguf_name: "granitemoe", model_type: "granitemoe", import_settings, import_tensors, ..llama::LLAMA };

pub const DENSE: Family = Family { gguf_name: "granite", model_type: "granite", ..MOE };

const FACTORS: Names = &[
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

const TENSORS: Names = &[
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
];

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.copy::<f32>(FACTORS)
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    llama::interleave_queries_and_keys(import)
}
