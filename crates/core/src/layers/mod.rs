//! The parts that models are made of. Each names its tensors, and is written once for every backend.

mod attention;
mod deltanet;
mod feed_forward;
mod indexer;
mod ngram;
mod pass;
mod residual;
mod rope;
mod sight;
mod vision;
mod wiring;

pub(crate) use attention::{Attention, AttentionOptions};
pub(crate) use deltanet::DeltaNet;
pub(crate) use feed_forward::FeedForward;
pub(crate) use ngram::NGrams;
pub(crate) use pass::{Pass, Table, Weights};
pub(crate) use residual::Residual;
pub(crate) use rope::Rope;
pub(crate) use sight::Sight;
pub(crate) use vision::Tower;
pub(crate) use wiring::{ExpertTensors, Manifest, MatrixId, Norm, TableId, Wiring};
