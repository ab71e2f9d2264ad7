//! Qwen3-Next: Qwen3.5's forerunner, whose DeltaNet keeps the value heads of each key head together.

use super::import::Names;
use super::{Family, Import, qwen3_5};
use crate::layers::{HeadOrder, ungroup};
use crate::store::Error;

pub const MOE: Family = Family {
    gguf_name: "qwen3next",
    model_type: "qwen3_next",
    import_tensors,
    layer: |builder| qwen3_5::layer(builder, HeadOrder::Grouped),
    ..qwen3_5::MOE
};

const TENSORS: Names = &[("linear_attn.in_proj_qkvz", "ssm_in"), ("linear_attn.in_proj_ba", "ssm_ba")];

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS, qwen3_5::TENSORS])?;
    qwen3_5::edit_hybrid_values(import);
    import.split("ssm_in", ["attn_qkv", "attn_gate"], |config, tensor| {
        Ok(ungroup(&tensor, config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?))
    })
}
