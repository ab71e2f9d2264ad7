//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

use super::decoder::{DecoderLayer, Mixer};
use super::{AnyLayer, Family};
use crate::layers::{AttentionOptions, Builder, MoeOptions};
use crate::store::Error;

pub const DENSE: Family = Family::new("qwen2", "qwen2", layer);

fn layer(builder: &mut Builder) -> Result<Box<dyn AnyLayer>, Error> {
    let attention = Mixer::attention(builder, AttentionOptions { qkv_biases: true, ..Default::default() })?;
    DecoderLayer::pre_norm(builder, attention, "ffn_norm", MoeOptions::SWIGLU)
}
