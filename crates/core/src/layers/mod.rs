//! The parts that models are made of. Each names its tensors and its cache, and is written once for every device.

mod attention;
mod builder;
mod context;
mod conv1d;
mod deltanet;
mod image_input;
mod indexer;
mod manifest;
mod mlp;
mod moe;
mod ngram;
mod residual;
mod rope;

pub(crate) use attention::{Attention, AttentionOptions};
pub(crate) use builder::Builder;
pub(crate) use context::{BatchTokens, ForwardContext};
pub(crate) use deltanet::DeltaNet;
pub(crate) use image_input::ImageInput;
pub(crate) use manifest::{ExpertTensors, Manifest, MatrixId, RmsNorm, Table, TableId, VectorId, Weights, dense_bytes};
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Experts, Moe, MoeSpec};
pub(crate) use ngram::NGrams;
pub(crate) use residual::Residual;
pub(crate) use rope::{RopeSpec, yarn_magnitude};
