//! Gemma 4's text model: Gemma 3 with larger heads in its global layers, and perhaps experts beside each MLP.

use serde_json::json;
use strata_kernels::{Activation, Device, Function};

use super::gemma3::{self, attention_options, complete_gemma_config, import_gemma_settings};
use super::import::{Config, Names};
use super::{AnyLayer, Family, Import, Layer};
use crate::layers::{
    Attention, AttentionOptions, Builder, ForwardContext, Mlp, MoeOptions, Residual, RmsNorm, RoutedExperts,
};
use crate::store::{Error, Tensor};

pub const TEXT: Family = Family {
    complete_config,
    import_settings,
    import_tensors,
    scales: gemma3::scales,
    ..Family::new("gemma4", "gemma4", layer)
};

/// A divisor that stops a frequency.
const STOPPED: f32 = 1e30;

const TENSORS: Names = &[
    ("layer_scalar", "layer_output_scale"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
];

struct GemmaLayer {
    attention_residual: Residual,
    attention: Attention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
    experts: Option<Experts>,
    output_norm: RmsNorm,
    output_scale: f32,
}

struct Experts {
    routed: RoutedExperts,
    router_norm: RmsNorm,
    input_norm: RmsNorm,
    /// For the outputs of the MLP and of the experts.
    branch_norms: [RmsNorm; 2],
}

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let hidden = builder.hidden;
    let usual = attention_options(builder)?;
    let keys_as_values = !usual.slides && builder.find("attn_v").is_none();
    let options = AttentionOptions { keys_as_values, value_norm: true, scale: Some(1.0), ..usual };
    let width = builder.size("feed_forward_length")?;
    let mut experts = None;
    if builder.get("expert_count")?.unwrap_or(0usize) > 0 {
        let options = MoeOptions { has_scales: true, ..MoeOptions::with(Activation::Gelu) };
        let routed = RoutedExperts::new(builder, options, hidden)?;
        builder.scratch(routed.scratch_floats + Mlp::scratch_floats(width) + 4 * hidden);
        let mut norm = |stem| builder.rms_norm(stem, hidden, 1);
        experts = Some(Experts {
            routed,
            router_norm: norm("ffn_gate_inp.scale")?,
            input_norm: norm("pre_ffw_norm_2")?,
            branch_norms: [norm("post_ffw_norm_1")?, norm("post_ffw_norm_2")?],
        });
    }
    Ok(Box::new(GemmaLayer {
        attention_residual: Residual::sandwich(builder, "attn_norm", "post_attention_norm")?,
        attention: Attention::new(builder, options)?,
        mlp_norm: builder.rms_norm("ffn_norm", hidden, 1)?,
        mlp: Mlp::new(builder, "", width, Activation::Gelu)?,
        experts,
        output_norm: builder.rms_norm("post_ffw_norm", hidden, 1)?,
        output_scale: builder.tensor("layer_output_scale", &[1])?.floats(0..1)?[0],
    }))
}

impl<D: Device> Layer<D> for GemmaLayer {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        self.attention_residual.apply(cx, x, |normed| self.attention.forward(cx, normed));
        let mlp = || self.mlp.forward(cx, &cx.rms_norm(self.mlp_norm, x));
        let y = match &self.experts {
            Some(experts) => experts.forward(cx, x, mlp),
            None => mlp(),
        };
        cx.device.add(x, &cx.rms_norm(self.output_norm, &y), 1.0);
        cx.device.apply(x, Function::Scale(self.output_scale));
    }
}

impl Experts {
    /// With the output of `mlp`, which runs beside them.
    fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &D::Buffer, mlp: impl Fn() -> D::Buffer) -> D::Buffer {
        let mut logits = self.routed.logits(cx, &cx.rms_norm(self.router_norm, x));
        cx.device.apply(&mut logits, Function::Scale((self.router_norm.size as f32).sqrt().recip()));
        let mut dense = None;
        let routed = self.routed.forward(cx, &cx.rms_norm(self.input_norm, x), &logits, &mut || {
            dense = Some(cx.rms_norm(self.branch_norms[0], &mlp()));
            None
        });
        let mut y = cx.rms_norm(self.branch_norms[1], &routed);
        cx.device.add(&mut y, &dense.expect("the experts have called for it"), 1.0);
        y
    }
}

fn complete_config(config: &mut Config) -> Result<(), Error> {
    complete_gemma_config(config)?;
    config.defaults(json!({"global_head_dim": 512, "sliding_window": 512}));
    config.alias("top_k_experts", "num_experts_per_tok");
    config.ignore("vocab_size_per_layer_input");
    if config.get("enable_moe_block")? != Some(true) {
        config.set("num_experts", 0);
    }
    // Only an image's tokens then see those after them.
    config.only("use_bidirectional_attention", "vision")?;
    // Its rope spans the whole head, but only a part of that turns.
    config.only("rope_type", "proportional")?;
    config.set("rope_type", "default");
    Ok(())
}

fn import_settings(import: &mut Import) -> Result<(), Error> {
    import.config.require::<Vec<String>>("layer_types")?;
    import_gemma_settings(import)?;
    let config = &import.config;
    let local_dim = config.size("head_dim")? as u32;
    let global_dim = config.size("global_head_dim")? as u32;
    let local_heads: u32 = config.require("num_key_value_heads")?;
    let shares_values = config.get("attention_k_eq_v")? == Some(true);
    let global_heads = config.get("num_global_key_value_heads")?.filter(|_| shares_values).unwrap_or(local_heads);
    let sliding: Vec<bool> = import.require("attention.sliding_window_pattern")?;
    let kv_heads = sliding.into_iter().map(|slides| if slides { local_heads } else { global_heads });
    import.set("attention.head_count_kv", Vec::from_iter(kv_heads));
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        import.set(key, global_dim);
        import.set(&format!("{key}_swa"), local_dim);
    }
    // llama.cpp needs the key.
    import.set("embedding_length_per_layer_input", 0u32);
    Ok(())
}

fn import_tensors(import: &mut Import) -> Result<(), Error> {
    import.rename(&[TENSORS, gemma3::TENSORS])?;
    let pairs = import.config.size("global_head_dim")? / 2;
    let turning = (import.config.get("partial_rotary_factor")?.unwrap_or(1.0f32) * pairs as f32) as usize;
    let divisors = Vec::from_iter((0..pairs).map(|pair| if pair < turning { 1.0 } else { STOPPED }));
    import.add("rope_freqs", Tensor::computed(&divisors));
    Ok(())
}
