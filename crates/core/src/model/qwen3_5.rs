//! Qwen3.5 and Qwen3.6: mostly DeltaNet, with gated attention in every few layers.

use strata_kernels::Activation;

use super::decoder::{DecoderLayer, Mixer};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import};
use crate::layers::{AttentionOptions, Builder, DeltaNet, HeadOrder, MoeOptions, QkNorm, Residual};
use crate::store::{Edit, Error, Tensor};

pub const MOE: Family = Family {
    import_settings,
    import_tensors,
    mtp_head: Some(|builder| Residual::pre_norm(builder, "nextn.shared_head_norm")),
    ..Family::new("qwen35moe", "qwen3_5_moe", |builder| layer(builder, HeadOrder::Tiled))
};

pub const DENSE: Family = Family { gguf_name: "qwen35", model_type: "qwen3_5", ..MOE };

const SIZES: Names = &[
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
];

pub const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];

pub fn layer(builder: &mut Builder, order: HeadOrder) -> Result<Box<dyn AnyLayer>, Error> {
    let mixer = if is_recurrent(builder)? {
        Mixer::DeltaNet(DeltaNet::new(builder, order, Activation::Silu)?)
    } else {
        let options = AttentionOptions { qk_norm: Some(QkNorm::EachHead), gated: true, ..Default::default() };
        Mixer::attention(builder, options)?
    };
    DecoderLayer::pre_norm(builder, mixer, "post_attention_norm", MoeOptions::SWIGLU)
}

/// Whether the current layer has DeltaNet in the place of attention.
pub fn is_recurrent(builder: &Builder) -> Result<bool, Error> {
    let number = builder.layer.unwrap_or(0) + 1;
    let by_interval = !number.is_multiple_of(builder.size_or("full_attention_interval", 4)?);
    Ok(!builder.is_mtp && builder.of_layer("attention.recurrent_layers")?.unwrap_or(by_interval))
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    if import.config.get::<String>("output_gate_type")?.is_some_and(|name| name != "swish") {
        import.config.only("output_gate_type", "silu")?;
    }
    import_hybrid_settings(import)?;
    Ok(())
}

/// Returns whether each layer is recurrent.
pub fn import_hybrid_settings(import: &mut Import) -> Result<Vec<bool>, Error> {
    import.copy::<u32>(SIZES)?;
    let config = &import.config;
    let inner = config.size("linear_num_value_heads")? * config.size("linear_value_head_dim")?;
    let mut recurrent: Vec<bool> = match config.get::<Vec<String>>("layer_types")? {
        Some(kinds) if kinds.iter().any(|kind| kind != "linear_attention" && kind != "full_attention") => {
            return Err(config.invalid("layer_types", "linear_attention or full_attention for Strata to run it"));
        }
        Some(kinds) => kinds.iter().map(|kind| kind == "linear_attention").collect(),
        None => {
            let interval = config.size("full_attention_interval")?;
            (1..=config.size("num_hidden_layers")?).map(|number| number % interval != 0).collect()
        }
    };
    if import.stored.tensors.keys().any(|name| name.starts_with("mtp.")) {
        recurrent.push(false);
        import.set("block_count", config.size("num_hidden_layers")? as u32 + 1);
        import.set("nextn_predict_layers", 1u32);
    }
    import.set("ssm.inner_size", u32::try_from(inner).unwrap_or(u32::MAX));
    import.set("attention.recurrent_layers", recurrent.clone());
    Ok(recurrent)
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS])?;
    arrange_hybrid_tensors(import)
}

pub fn edit_hybrid_values(import: &mut Import) {
    // These norms multiply by `1 + weight`.
    import.edit_values(|stem| stem.contains("norm") && stem != "ssm_norm", |weight| weight + 1.0);
    import.edit_values(|stem| stem == "ssm_a", |log| -log.exp());
}

pub fn arrange_hybrid_tensors(import: &mut Import) -> Result<(), Error> {
    for stem in ["attn_qkv", "attn_gate", "ssm_conv1d"] {
        import.arrange(stem, |config, tensor| {
            Ok(ValueHeads::of(config)?.rows(&tensor, config.size("linear_value_head_dim")?))
        })?;
    }
    for stem in ["ssm_alpha", "ssm_beta"] {
        import.arrange(stem, |config, tensor| Ok(ValueHeads::of(config)?.rows(&tensor, 1)))?;
    }
    for stem in ["ssm_a", "ssm_dt.bias"] {
        import.arrange(stem, |config, tensor| Ok(ValueHeads::of(config)?.values(tensor)))?;
    }
    edit_hybrid_values(import);
    import.arrange("ssm_out", |config, tensor| Ok(ValueHeads::of(config)?.columns(tensor)))
}

/// GGUF orders DeltaNet's value heads so that head `h` uses key head `h % key_heads`. This lists their stored places.
struct ValueHeads(Vec<usize>);

impl ValueHeads {
    fn of(config: &Config) -> Result<Self, Error> {
        let keys = config.size("linear_num_key_heads")?;
        let values = config.size("linear_num_value_heads")?;
        Ok(Self((0..values).map(|head| (head % keys * (values / keys) + head / keys) % values).collect()))
    }

    /// Reorders the last rows, `per_head` at a time.
    fn rows(&self, tensor: &Tensor, per_head: usize) -> Option<Tensor> {
        let first = tensor.rows().checked_sub(self.0.len() * per_head)?;
        let heads = self.0.iter().map(|head| first + head * per_head..first + (head + 1) * per_head);
        Some(tensor.select(std::iter::once(0..first).chain(heads)))
    }

    /// Reorders a vector with a value for each head.
    fn values(&self, vector: Tensor) -> Option<Tensor> {
        let count = vector.cols();
        self.rows(&vector.reshaped(&[count, 1])?, 1)?.reshaped(&[count])
    }

    fn columns(self, tensor: Tensor) -> Option<Tensor> {
        tensor.cols().is_multiple_of(self.0.len()).then(|| tensor.edited(Edit::Columns(self.0)))
    }
}
